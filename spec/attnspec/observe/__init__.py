"""Watch torch code run, and read the paper's parts out of what it did."""
