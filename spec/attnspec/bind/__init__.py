"""Work out how to build and call one definition: the adapter that a user would have written.

Names and source only put the guesses in order. Running them decides.
"""
