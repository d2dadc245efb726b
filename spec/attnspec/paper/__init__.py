"""The paper as numbers: the oracle, the fixed cases, and how numbers are compared."""
