"""Work out the adapter that a user would have written. Names are hints; only behaviour confirms."""
