"""Whether two implementations, A and B, compute the same function, and where they part.

`targets` finds the components that correspond, and `pairs` gives two of them the same weights and inputs. `alignment`
follows both tapes to each step at which they part, and `places` and `words` say where and how.
"""
