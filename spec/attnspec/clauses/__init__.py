"""The specification: one file of plain pytest per topic."""
