"""Try to refute each fault before it is reported."""
