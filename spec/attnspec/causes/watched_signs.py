"""What the recognisers of several causes say of the masks of a real run."""

from collections.abc import Callable, Iterator

from attnspec.causes.cause import Sign
from attnspec.parts.watched import Batch, Mend, MendKind, Padding, Sentence, Sight
from attnspec.result import Witness

REAL_MASK_CLAUSES = ("batch.finite", "batch.future", "batch.padding", "decoding.causal")
# These faults let through what a right mask hides. The check of the model itself names them.
_FAULTS_IN_THE_ATTENTION = (
    *("mask-ignored", "mask-fill-near-zero", "mask-fill-positive", "mask-multiplied", "mask-after-softmax"),
    *("mask-wrong-sample", "softmax-axis", "heads-split", "heads-merge", "norm-axis"),
)


def changing_in_the_real_pass(what: str, moved: float) -> Callable[[], Witness]:
    return lambda: Witness(f"In the real pass, changing {what} moves the result by {moved:.2g} of its size.", moved)


def _cures(part: Batch | Sentence, kind: MendKind) -> Iterator[tuple[Mend, str]]:
    """The changes of this kind that cured the real run, each with the trouble that it cured."""
    if part.sight and part.sight.mend and part.sight.mend.kind == kind:
        yield part.sight.mend, f"position {part.sight.position} sees {len(part.sight.later)} later ones"
    if isinstance(part, Batch):
        if part.nan_mend and part.nan_mend.kind == kind:
            yield part.nan_mend, f"the loss is {part.loss}"
        for padding in part.padding:
            if padding.mend and padding.mend.kind == kind:
                yield padding.mend, f"{padding.seen} padded positions, of id {padding.id}, are seen"


def cured_signs(part: Batch | Sentence, kind: MendKind, says: str, cure: str) -> Iterator[Sign]:
    """A sign for each trouble that a change of this kind cured. `cure` says what the change was."""
    for mend, trouble in _cures(part, kind):
        yield Sign(mend.place, f"{says}: {trouble}. With {cure}, that ends.")


def uncured_look_ahead(part: Batch | Sentence) -> Sight | None:
    """What a position sees, if that includes later tokens and no change to a mask cured it."""
    return part.sight if part.sight and part.sight.later and not part.sight.mend else None


def sees_later_sign(part: Batch | Sentence, sight: Sight) -> Sign:
    when = "in training" if isinstance(part, Batch) else "in decoding, though it did not in training"
    count = f"{len(sight.later)} of the {sight.length - sight.position - 1} later tokens"
    says = f"lets position {sight.position} see {count} {when}."
    if sight.mask == "none":
        says += " The attention is given no mask."
    return Sign(
        sight.mask_at,
        says,
        unless=_FAULTS_IN_THE_ATTENTION,
        experiment=changing_in_the_real_pass("those tokens", sight.moved),
    )


def sees_padding_sign(padding: Padding, says: str) -> Sign:
    seen = f"{padding.seen} of {padding.cells} padded positions, of id {padding.id}, reach the scored logits."
    return Sign(
        padding.place,
        f"{says}: {seen}",
        unless=_FAULTS_IN_THE_ATTENTION,
        experiment=changing_in_the_real_pass("them", padding.moved),
    )
