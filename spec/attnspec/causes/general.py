"""The two causes that any kind of part may have. Each topic adds recognisers of its own to them."""

from attnspec.causes.cause import Cause

FAULTS_THAT_MIX_POSITIONS = ("heads-split", "heads-merge", "groups-mix-positions")

crash = Cause(
    "crash",
    "fault",
    summary="The code raises on input that is certainly valid.",
    help="mend this line so that it holds for every valid size.",
    wrong="k = self.w_k(key).view(B, L_q, h, d_k)",
    right="k = self.w_k(key).view(B, L_k, h, d_k)",
    defect=True,
)

unexplained = Cause(
    "unexplained",
    "fault",
    summary="A rule is broken, and no known cause reproduces what the code does.",
    help="compare this step with the rule. To print it, give `attnspec explain` the first name in the "
    "finding's brackets.",
)
