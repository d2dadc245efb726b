"""Causes in an attention kernel."""

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper import oracle

key_dropped = Cause(
    "key-dropped",
    "fault",
    summary="A key that a query may see has no effect on it, as when a loop over tiles stops short.",
    help="cover every key: round the number of tiles up, and mask only the part past L_k.",
    wrong="for start in range(0, L_k - TILE + 1, TILE):",
    right="for start in range(0, L_k, TILE):",
)
key_dropped.deviation(
    "attention",
    "never attends to the last key",
    hide=lambda scores, mask: oracle.hide(scores, mask & (np.arange(scores.shape[-1]) < scores.shape[-1] - 1)),
)

precision_lost = Cause(
    "precision-lost",
    "fault",
    summary="The result is much less precise than its type, as when float32 is multiplied in TF32 or in half "
    "precision.",
    help="multiply and accumulate in at least the inputs' type, or check with the --dtype that the code really uses.",
    wrong='scores = tl.dot(q, tl.trans(k), input_precision="tf32")',
    right='scores = tl.dot(q, tl.trans(k), input_precision="ieee")',
)
