"""Record torch code as it runs, and run any stretch of it again on other values."""
