"""The parts of torch code as clauses see them: NumPy arrays and functions, batch first, whatever the code's layout."""
