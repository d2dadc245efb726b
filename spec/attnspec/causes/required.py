"""Causes of a required part that is not there, or is not the code's own."""

from collections.abc import Iterator

from attnspec.causes.cause import Cause, Sign
from attnspec.parts.required import REQUIRABLE, Requirement
from attnspec.subject import Place

# A part with one of these faults was written, and does not do its work.
_FAULTS_THAT_DISABLE = {"cross-attention": ("cross-attention-wiring",), "positions": ("pe-not-added",)}

part_missing = Cause(
    "part-missing",
    "fault",
    summary="A kind of part that `--require` names is not in the code.",
    help="write that part, and use it in the model.",
    wrong="self.d_k = d_model  # n_heads is never used",
    right="self.d_k = d_model // n_heads",
    waivable_in_code=False,
)


@part_missing.recogniser("required.parts")
def _is_not_there(requirement: Requirement) -> Sign | None:
    if requirement.found:
        return None
    seen = [kind for kind in REQUIRABLE if any(sighting.kind == kind for sighting in requirement.sightings)]
    instead = f"These kinds of part ran: {', '.join(seen)}." if seen else "No part of a Transformer ran."
    says = f"({REQUIRABLE[requirement.kind]}) is required, and is missing. {instead}"
    return Sign(Place(requirement.kind), says, unless=_FAULTS_THAT_DISABLE.get(requirement.kind, ()))


not_by_hand = Cause(
    "not-by-hand",
    "fault",
    summary="Under `--by-hand`, ready-made code does a required part's mathematics.",
    help="write this step out yourself, with linear maps, products and a softmax or other plain operations.",
    wrong="out, _ = self.multihead_attention(q, k, v)",
    right="out = (q @ k.mT / math.sqrt(d_k)).softmax(-1) @ v",
    waivable_in_code=False,
)


@not_by_hand.recogniser("required.parts")
def _is_borrowed(requirement: Requirement) -> Iterator[Sign]:
    for loan in requirement.loans:
        yield Sign(loan.place, f"leaves the work to `{loan.lender}`, and `{requirement.kind}` is required by hand.")
