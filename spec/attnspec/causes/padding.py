"""Causes in how padding is hidden."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.kernels import KERNEL_CLAUSES, kernel_leak_sign
from attnspec.causes.mask_code import pass_an_unused_mask
from attnspec.causes.mask_signs import Breach, builder_sign, mask_sign
from attnspec.causes.stepping_signs import LEFT_PADDING_CLAUSES, symptom_sign
from attnspec.causes.watched_signs import sees_padding_sign
from attnspec.parts.attention import Attention
from attnspec.parts.masks import MaskBuilder
from attnspec.parts.model import Dependence
from attnspec.parts.steppings import Stepping
from attnspec.parts.watched import Batch

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit
    from attnspec.porting.kernel import Kernel

padding_leaks = Cause(
    "padding-leaks",
    "fault",
    summary="The model has a padding mask, yet padding moves the outputs at real positions.",
    help="hide padded keys in every attention that reads them.",
    wrong="out = self.cross_attention(x, memory, memory)",
    right="out = self.cross_attention(x, memory, memory, source_mask)",
    defect=True,
)


SEES_PADDING = "lets real positions see padding, though there is a mask for it."


@padding_leaks.recogniser("mask.given")
def _is_not_handed_the_padding_mask(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    if not breach.mask_has_no_effect:
        return
    unless: tuple[str, ...] = ()
    if attention.role == "decoder" or attention.must_be_causal:  # the causal mask would hide padding on the right
        unless += ("causal-missing", "causal-sees-future", "window-two-sided")
    if any(p.reads != p.should_read for p in attention.projections):
        unless += ("cross-attention-wiring",)
    yield breach.sign(breach.loss.place, SEES_PADDING, unless)


@padding_leaks.recogniser("mask.given")
def _hides_only_some_padding(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    masking = breach.masking
    if not breach.hides_too_much and not breach.shows_future:
        hides_queries = not masking.sees.any(-1).all()
        place = masking.places.built() if hides_queries else masking.places.lost("padding").place
        yield breach.sign(place, SEES_PADDING, unless=("mask-fill-near-zero",))


@padding_leaks.recogniser("mask.training")
def _sees_padding_in_training(attention: Attention) -> Iterator[Sign]:
    if training := attention.masking_in_training():
        place = training.places.lost("padding").place
        yield mask_sign(training, attention.masking("masked").sees, place, "sees padding in training mode alone.")


@padding_leaks.recogniser("mask.builder")
def _builds_a_mask_that_shows_padding(builder: MaskBuilder) -> Iterator[Sign]:
    if builder.allows[0].all() and not builder.allows.all():
        yield builder_sign(builder, "leaves padding visible to real positions.")


padding_leaks.deviation("cross_attention", "does not hide the memory's padding", cross_mask=np.ones_like)


@padding_leaks.recogniser("model.finite")
def _has_nan_only_with_padding(dependence: Dependence) -> Sign | None:
    if np.isfinite(dependence.real_outputs("open")).all() and not np.isfinite(dependence.real_outputs("masked")).all():
        says = "gives NaN at real positions of a padded batch."
        return Sign(dependence.first_nan_at("masked"), says, unless=ANY_FAULT)
    return None


@padding_leaks.recogniser(*KERNEL_CLAUSES)
def _kernel_sees_padding(kernel: Kernel) -> Sign | None:
    return kernel_leak_sign(kernel, "padding")


@padding_leaks.recogniser("batch.padding", alongside=True)
def _leaks_past_its_mask(batch: Batch) -> Iterator[Sign]:
    leaking = (each for each in batch.padding if each.seen and each.is_masked and not each.mend)
    return (sees_padding_sign(each, "has an attention that the padding mask does not reach") for each in leaking)


@padding_leaks.recogniser(*LEFT_PADDING_CLAUSES)
def _steps_see_the_padding(stepping: Stepping) -> Sign | None:
    says = "lets real positions see the padding when it decodes."
    return symptom_sign(stepping, "padding", says)


padding_leaks.mend(pass_an_unused_mask)


@padding_leaks.mend
def _hide_padded_keys(code: Code) -> Iterator[Edit]:
    """Move a mask that is laid along the queries, as `mask[:, None, :, None]`, to the keys."""
    match code.node:
        case ast.Subscript(_, ast.Tuple([_, _, ast.Slice(), ast.Constant(None)])):
            yield code.becomes(f"{code.inner.operand}[:, None, None, :]")


@padding_leaks.mend
def _hide_the_sources_padding_in_the_memory_too(code: Code) -> Iterator[Edit]:
    if code.built_as.startswith("Transformer") and "memory_key_padding_mask" not in code.keywords:
        masks = filter(None, (part.keywords.get("src_key_padding_mask") for part in code.in_function()))
        yield from (code.with_argument(None, "memory_key_padding_mask", mask) for mask in masks)


no_padding_mask = Cause(
    "no-padding-mask",
    "hazard",
    summary="There is no padding mask, so a padded batch will give other outputs than its sentences alone.",
    help="hide padded keys before batching sequences of different lengths.",
    wrong="memory = self.encoder(x)",
    right="may_see = (tokens != pad)[:, None, None, :]  # (B, 1, 1, L_k)\nmemory = self.encoder(x, may_see)\n",
)


@no_padding_mask.recogniser("mask.padding")
def _cannot_be_told_of_padding(attention: Attention) -> Iterator[Sign]:
    first = next(peer for peer in attention.peers if not peer.padded)
    yield Sign(first.places.top, "has no padding mask, so in a padded batch the padding moves real outputs.")


@no_padding_mask.recogniser("batch.padding", alongside=True)
def _has_no_mask(batch: Batch) -> Iterator[Sign]:
    unmasked = (each for each in batch.padding if each.seen and not each.is_masked)
    return (sees_padding_sign(each, "gives a padded batch no padding mask") for each in unmasked)


padding_on_queries = Cause(
    "padding-on-queries",
    "hazard",
    summary="The padding mask hides queries, not keys. Under a causal mask that is harmless, until padding is on "
    "the left.",
    help="put the padding mask on the key axis, the last one.",
    wrong="may_see = (tokens != pad)[:, None, :, None]  # (B, 1, L_q, 1)",
    right="may_see = (tokens != pad)[:, None, None, :]  # (B, 1, 1, L_k)",
)


@padding_on_queries.recogniser("mask.padded-keys")
def _hides_padded_queries(attention: Attention) -> Iterator[Sign]:
    says = "hides padding as queries and not as keys, which is harmless only when the padding is on the right."
    yield Sign(attention.masking("masked").places.padding_test, says)


@unexplained.recogniser("model.finite")
def _has_nan(dependence: Dependence) -> Sign | None:
    if not np.isfinite(dependence.real_outputs("open")).all():
        return Sign(dependence.first_nan_at("open"), "first gives NaN here.", unless=ANY_FAULT)
    return None
