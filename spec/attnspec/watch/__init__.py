"""Watch real training and decoding, without changing what they compute.

The `recorder` notes how each value is made from others, and `replay` runs any of that again on other values. The
`watcher` hands what it sees to `batches`, `updates` and `sentences`, whose experiments measure it.
"""
