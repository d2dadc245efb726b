"""Hold a gateway client and its config to the clauses, with every call stubbed."""
