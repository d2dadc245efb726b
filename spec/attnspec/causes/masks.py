"""Causes in which mask an attention has, and in whether it obeys it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.kernels import KERNEL_CLAUSES, kernel_leak_sign
from attnspec.causes.mask_code import complement_of, given_masks, is_triangle, pass_an_unused_mask, unused_masks
from attnspec.causes.mask_signs import (
    FAULTS_THAT_HIDE_WRONG_KEYS,
    Breach,
    builder_sign,
    mask_sign,
    own_mask_sign,
    wrong_triangle_signs,
)
from attnspec.causes.watched_signs import REAL_MASK_CLAUSES, cured_signs
from attnspec.paper import oracle
from attnspec.paper.masks import is_borrowed, is_causal_or_padding, other_triangle
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.parts.masks import MaskBuilder, Masking
from attnspec.parts.watched import Batch, Sentence
from attnspec.subject import Place

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit
    from attnspec.porting.kernel import Kernel

masks_swapped = Cause(
    "masks-swapped",
    "fault",
    summary="A call passes two masks in each other's places.",
    help="pass the masks in the order of the parameters, or by keyword.",
    wrong="y = layer(y, memory, tgt_mask, src_mask)  # forward(y, memory, src_mask, tgt_mask)",
    right="y = layer(y, memory, src_mask, tgt_mask)",
    defect=True,
    explains=("causal-missing", "cross-attention-mask", "mask-wrong-sample"),
)


@masks_swapped.recogniser("mask.causal", "mask.given", before=("causal-only-in-training",))
def _is_given_the_other_mask(attention: Attention) -> Iterator[Sign]:
    masking = attention.masking("masked")
    if attention.role == "decoder" and (place := masking.places.swapped()):
        says = "passes two masks under each other's names, so that the decoder sees its future."
        yield mask_sign(masking, oracle.causal(attention.sizes.S), place, says)


@masks_swapped.mend
def _swap_them_back(code: Code) -> Iterator[Edit]:
    return (first.swapped_with(second) for first, second in combinations(given_masks(code), 2))


mask_wrong_sample = Cause(
    "mask-wrong-sample",
    "fault",
    summary="A head gets another sample's mask.",
    help="spread the mask over the heads in the order in which batch and heads were joined.",
    wrong="mask = mask.repeat(h, 1, 1)  # scores are (B * h, L_q, L_k), sample by sample",
    right="mask = mask.repeat_interleave(h, dim=0)",
    defect=True,
)


@mask_wrong_sample.recogniser("mask.given", before=("causal-only-in-training",))
def _takes_another_samples_mask(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    masking, own = breach.masking, attention.own_mask
    has_the_targets_mask = attention.role == "cross" and masking.is_made_from_target
    if is_borrowed(masking.sees, masking.given & own) and (masking.sees != own).any() and not has_the_targets_mask:
        yield breach.sign(masking.places.spread, "gives some heads the mask of another sample.")


def _hide_by_tiled_masks(scores: Array, mask: Array) -> Array:
    batch, h = scores.shape[:2]
    by_sample = np.broadcast_to(mask, (batch, 1, *scores.shape[2:]))
    return oracle.hide(scores, np.tile(by_sample, (h, 1, 1, 1)).reshape(scores.shape))


mask_wrong_sample.deviation("attention", "gives some heads another sample's mask", hide=_hide_by_tiled_masks)
mask_wrong_sample.deviation(
    "attention",
    "gives every sample the first one's mask",
    hide=lambda scores, mask: oracle.hide(scores, mask[:1] if mask.ndim == 4 else mask),
)


@mask_wrong_sample.mend
def _repeat_the_other_way(code: Code) -> Iterator[Edit]:
    for call in (part for part in code.upstream() if len(part.arguments) > 1):
        count = call.arguments[1]
        if call.is_call("repeat"):
            yield call.called_as(f"repeat_interleave({count}, dim=0)")
        elif call.is_call("repeat_interleave"):
            mask = call.arguments[0].operand
            yield from (call.becomes(f"{mask}.repeat({count}{ones})") for ones in (", 1, 1", ", 1", ", 1, 1, 1", ""))


mask_ignored = Cause(
    "mask-ignored",
    "fault",
    summary="The mask has no effect, as when the result of masked_fill is dropped.",
    help="apply the mask to the scores, and keep the result.",
    wrong="scores.masked_fill(~may_see, -math.inf)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
    worsens=FAULTS_THAT_HIDE_WRONG_KEYS,
)


@mask_ignored.recogniser("mask.given", before=("causal-missing",))
def _drops_a_given_mask(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    if breach.mask_has_no_effect and (breach.loss.inside or attention.role == "alone"):
        yield breach.sign(breach.loss.place, "is given a mask that does not reach its softmax.")


@mask_ignored.recogniser("mask.causal", before=("causal-missing",))
def _drops_its_causal_mask(attention: Attention) -> Iterator[Sign]:
    masking = attention.masking("masked")
    if masking.sees[0].all() and (loss := masking.places.lost("causal")).inside:
        says = "has a causal mask that does not reach its softmax."
        yield mask_sign(masking, oracle.causal(attention.sizes.S), loss.place, says)


mask_ignored.deviation("attention", "attends to the keys that the mask hides", hide=lambda scores, mask: scores)


@mask_ignored.recogniser(*KERNEL_CLAUSES)
def _kernel_sees_a_hidden_key(kernel: Kernel) -> Sign | None:
    return kernel_leak_sign(kernel, "any")


@mask_ignored.mend
def _keep_the_masked_scores(code: Code) -> Iterator[Edit]:
    return code.results_kept()


mask_ignored.mend(pass_an_unused_mask)


mask_inverted = Cause(
    "mask-inverted",
    "fault",
    summary="The mask builder and the attention disagree on what True means.",
    help="invert the mask in the builder or in the attention, so that the two agree.",
    wrong="mask = tokens != pad  # True is visible\nscores = scores.masked_fill(mask[:, None, None], -math.inf)\n",
    right="mask = tokens != pad  # True is visible\nscores = scores.masked_fill(~mask[:, None, None], -math.inf)\n",
    defect=True,
)


INVERTED = "hides what it should show and shows what it should hide."


def _inverted_words(masking: Masking) -> str:
    """Either the line that builds the mask or the one that applies it may be mended, so both are cited."""
    built, applied = masking.places.built(), masking.places.applied
    if (built.file, built.line) == (applied.file, applied.line):
        return INVERTED
    return f"{INVERTED} The mask is built at {built.cited}, and applied at {applied.cited}."


@mask_inverted.recogniser("mask.built-in", "mask.whole-source")
def _has_an_inverse_mask_of_its_own(attention: Attention) -> Iterator[Sign]:
    if other_triangle(attention.own_mask) == ("inverse", 0):
        yield own_mask_sign(attention, _inverted_at(attention), _inverted_words(attention.masking("open")))


def _inverted_at(attention: Attention) -> Place:
    """The line to blame for an inverted mask.

    That is the line that applies it, if the attention stands alone, or if it reads masks from several builders and
    all of them the wrong way round. Otherwise it is the line that builds this one.
    """
    places = attention.masking("open").places
    maskings = [peer.masking("masked") for peer in attention.peers]
    here = [masking for masking in maskings if masking.places.applied == places.applied and masking.how != "none"]
    inverts_all = not any(masking.sees[0, 0, -1, 0] for masking in here) and len({m.places.built() for m in here}) > 1
    return places.applied if inverts_all or attention.role == "alone" else places.built()


@mask_inverted.recogniser("mask.given")
def _inverts_a_given_mask(attention: Attention) -> Iterator[Sign]:
    if not attention.reads_source:
        signs = wrong_triangle_signs(attention, "inverse", INVERTED)
        yield from (replace(sign, says=_inverted_words(Breach(attention).masking)) for sign in signs)


@mask_inverted.recogniser("mask.builder", before=("causal-sees-future",))
def _builds_an_inverse_mask(builder: MaskBuilder) -> Iterator[Sign]:
    if is_causal_or_padding(~builder.allows, builder.keep):
        says = "marks the positions the other way round than the attention reads them"
        yield builder_sign(builder, f"{says} at {builder.read_at}." if builder.read_at else f"{says}.")
    else:
        yield from wrong_triangle_signs(builder, "inverse", INVERTED)


mask_inverted.deviation(
    "attention",
    "hides the keys where the mask is true, which are the ones to see",
    hide=lambda scores, mask: oracle.hide(scores, ~mask),
)
mask_inverted.deviation("causal", "marks the keys to hide, not the keys to see", causal=lambda n: ~oracle.causal(n))


@mask_inverted.recogniser(*REAL_MASK_CLAUSES, alongside=True)
def _works_when_inverted(part: Batch | Sentence) -> Iterator[Sign]:
    return cured_signs(
        part, "inverted", "makes a mask that the attention reads the other way round", "the mask inverted"
    )


_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def _is_made_additive(code: Code) -> bool:
    """Whether it turns a mask into a term for the scores, as `mask * -1e9` does."""
    return code.is_operation(ast.Mult) and (code.sides[1].number or 0) <= -1e4


@mask_inverted.mend
def _invert_the_mask(code: Code) -> Iterator[Edit]:
    """Undo one step that inverts the mask, the nearest first. The mask may be built anywhere in the file."""
    paddings = (part for part in code.in_file() if part.comparison and any("pad" in s.name.lower() for s in part.sides))
    for part in [*code.upstream(), *paddings, *filter(_is_made_additive, code.in_file())]:
        if isinstance(part.node, ast.UnaryOp) and isinstance(part.node.op, ast.Invert):
            yield part.becomes(part.inner)
        elif part.comparison == "==" and part.sides[1].number == 1:
            yield part.sides[1].becomes(0)
        elif part.comparison and not part.is_in_a_test:
            yield part.with_operator(part.comparison, _OPPOSITES[part.comparison])
        elif part.is_call("where") and len(part.arguments) == 3:
            yield part.arguments[1].swapped_with(part.arguments[2])
        elif _is_made_additive(part):
            yield part.sides[0].becomes(f"1.0 - {part.sides[0].term}")
        elif is_triangle(part):
            yield complement_of(part)


cross_attention_mask = Cause(
    "cross-attention-mask",
    "fault",
    summary="Cross-attention is causal, or gets the target's mask.",
    help="give cross-attention the source's padding mask and nothing else.",
    wrong="out = self.cross_attention(x, memory, memory, target_mask)",
    right="out = self.cross_attention(x, memory, memory, source_mask)",
)


HIDES_SOURCE = "hides real source positions in its cross-attention."


@cross_attention_mask.recogniser("mask.whole-source")
def _hides_source_positions_unasked(attention: Attention) -> Iterator[Sign]:
    if attention.role == "cross":
        yield own_mask_sign(attention, attention.places.call, HIDES_SOURCE)


@cross_attention_mask.recogniser("mask.given", before=("causal-sees-future",))
def _is_given_the_wrong_mask(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    masking = breach.masking
    if attention.role != "cross" or breach.mask_has_no_effect:
        return
    if breach.hides_too_much or masking.is_made_from_target:
        loss = masking.places.lost("padding")  # the line that had the source's mask, and passed on the target's
        is_swapped = masking.is_made_from_target and attention.padded and not loss.inside
        place = masking.places.made_for_it_alone or (loss.place if is_swapped else attention.places.call)
        yield breach.sign(place, _what_cross_attention_gets_wrong(breach), unless=("padding-leaks",))


def _what_cross_attention_gets_wrong(breach: Breach) -> str:
    if not breach.shows_too_much:
        return HIDES_SOURCE
    if breach.hides_too_much:
        return "hides real source positions in its cross-attention, and shows some that it should hide."
    return "gives its cross-attention the target's mask, which shows source positions that it should hide."


cross_attention_mask.deviation(
    "cross_attention", "gives cross-attention the causal mask", cross_mask=lambda mask: oracle.causal(mask.shape[-2])
)
cross_attention_mask.deviation("cross_attention", "makes cross-attention causal as well", cross_mask=np.tril)


@cross_attention_mask.mend
def _pass_the_sources_mask(code: Code) -> Iterator[Edit]:
    yield from (given.becomes(mask) for given in given_masks(code) for mask in unused_masks(code))


attention_window = Cause(
    "attention-window",
    "variant",
    summary="A position sees only its neighbours.",
    help="to match the paper, hide only padding and, in the decoder, the future.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).tril().triu(1 - window)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
)


@attention_window.recogniser("mask.built-in", "mask.whole-source")
def _sees_only_its_neighbours(attention: Attention) -> Iterator[Sign]:
    if attention.has_window:
        place = attention.masking("open").places.built()
        yield own_mask_sign(attention, place, "lets a position see only those near it.")


attention_sparse = Cause(
    "attention-sparse",
    "variant",
    summary="A position sees a regular pattern of others: strided, in blocks, or with global positions.",
    help="to match the paper, hide only padding and, in the decoder, the future.",
    wrong="may_see = (distance >= 0) & (distance % stride == 0)",
    right="may_see = distance >= 0",
)


@attention_sparse.recogniser("mask.built-in", "mask.whole-source")
def _sees_a_regular_pattern(attention: Attention) -> Iterator[Sign]:
    if attention.has_sparse_mask:
        place = attention.masking("open").places.built()
        yield own_mask_sign(attention, place, "lets a position see only a fixed pattern of others.")


encoder_masked = Cause(
    "encoder-masked",
    "fault",
    summary="The encoder's self-attention hides real positions, as a causal mask would.",
    help="give the encoder a padding mask only: each of its positions sees the whole source.",
    wrong="memory = encoder(source, mask=causal)",
    right="memory = encoder(source, mask=source != pad_id)",
)


@encoder_masked.recogniser("mask.whole-source")
def _hides_positions_unasked(attention: Attention) -> Iterator[Sign]:
    if attention.role == "encoder":
        yield own_mask_sign(attention, attention.places.call, "hides real positions from the encoder.")


@encoder_masked.recogniser("mask.given", before=("causal-sees-future",))
def _is_given_a_mask_that_hides_real_positions(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    if attention.role == "encoder" and breach.hides_too_much and not breach.masking.sees[0].all():
        yield breach.sign(attention.places.call, "hides real positions from the encoder.")


@unexplained.recogniser("mask.built-in")
def _hides_a_pattern_of_its_own(attention: Attention) -> Iterator[Sign]:
    place = attention.masking("open").places.built()
    yield own_mask_sign(attention, place, "first differs at the mask: it hides a pattern of its own.")


@unexplained.recogniser("mask.given")
def _hides_other_keys(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    says = "first differs at the mask: it hides other keys than it is told to."
    yield breach.sign(breach.masking.places.applied, says, unless=("causal-missing", "cross-attention-mask"))


@unexplained.recogniser("mask.builder")
def _builds_another_mask(builder: MaskBuilder) -> Iterator[Sign]:
    yield builder_sign(builder, "builds a mask that is neither causal nor a padding mask.")
