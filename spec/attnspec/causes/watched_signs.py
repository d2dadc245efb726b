"""What the recognisers of several causes say of the masks of a real run."""

from collections.abc import Callable, Iterator

from attnspec.causes.cause import Sign
from attnspec.parts.watched import Batch, Mend, MendKind, Padding, Sentence, Sight
from attnspec.result import Witness

ON_REAL_MASKS = ("batch.finite", "batch.future", "batch.padding", "decoding.causal")
# Faults inside an attention, which the model's own clauses name, and which let through what a right mask hides.
IN_THE_ATTENTION = (
    *("mask-ignored", "mask-fill-near-zero", "mask-fill-positive", "mask-multiplied", "mask-after-softmax"),
    *("mask-wrong-sample", "softmax-axis", "heads-split", "heads-merge", "norm-axis"),
)


def changing(what: str, moved: float) -> Callable[[], Witness]:
    return lambda: Witness(f"In the real pass, changing {what} moves the result by {moved:.2g} of its size.", moved)


def _mends(part: Batch | Sentence, kind: MendKind) -> Iterator[tuple[Mend, str]]:
    """The changes of this kind that cured the real run, each with the trouble that it cured."""
    if part.sight and part.sight.mend and part.sight.mend.kind == kind:
        yield part.sight.mend, f"position {part.sight.position} sees {len(part.sight.later)} later ones"
    if isinstance(part, Batch):
        if part.nan_mend and part.nan_mend.kind == kind:
            yield part.nan_mend, f"the loss is {part.loss}"
        for padding in part.padding:
            if padding.mend and padding.mend.kind == kind:
                yield padding.mend, f"{padding.seen} padded positions, of id {padding.id}, are seen"


def mended(part: Batch | Sentence, kind: MendKind, says: str, cure: str) -> Iterator[Sign]:
    for mend, trouble in _mends(part, kind):
        yield Sign(mend.place, f"{says}: {trouble}. With {cure}, that ends.")


def unmended(part: Batch | Sentence) -> Sight | None:
    return part.sight if part.sight and part.sight.later and not part.sight.mend else None


def sees_later(part: Batch | Sentence, sight: Sight) -> Sign:
    when = "in training" if isinstance(part, Batch) else "in decoding, though it did not in training"
    count = f"{len(sight.later)} of the {sight.length - sight.position - 1} later tokens"
    says = f"lets position {sight.position} see {count} {when}."
    if sight.mask == "none":
        says += " The attention is given no mask."
    return Sign(sight.mask_at, says, unless=IN_THE_ATTENTION, experiment=changing("those tokens", sight.moved))


def sees_padding(padding: Padding, says: str) -> Sign:
    seen = f"{padding.seen} of {padding.cells} padded positions, of id {padding.id}, reach the scored logits."
    return Sign(padding.place, f"{says}: {seen}", unless=IN_THE_ATTENTION, experiment=changing("them", padding.moved))
