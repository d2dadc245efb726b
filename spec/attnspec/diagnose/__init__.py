"""Name the cause of a broken clause, with the measured evidence and the line to mend."""
