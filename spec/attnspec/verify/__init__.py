"""Hold a subject to the clauses, and try to refute each fault before it is reported."""
