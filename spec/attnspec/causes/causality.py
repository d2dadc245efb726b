"""Causes in what a decoder sees of the future."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.kernels import KERNEL_CLAUSES, kernel_leak_sign
from attnspec.causes.mask_code import diagonal_of, is_triangle, pass_an_unused_mask, with_diagonal, with_other_half
from attnspec.causes.mask_signs import (
    TRIANGLE_CLAUSES,
    Breach,
    builder_sign,
    looking_ahead_sign,
    mask_sign,
    wrong_triangle_signs,
)
from attnspec.causes.stepping_signs import CACHE_CLAUSES, WHAT_IT_SEES, symptom_sign
from attnspec.causes.watched_signs import sees_later_sign, uncured_look_ahead
from attnspec.paper import oracle
from attnspec.paper.masks import other_triangle
from attnspec.parts.attention import Attention
from attnspec.parts.masks import MaskBuilder
from attnspec.parts.model import NOTHING, Dependence
from attnspec.parts.steppings import Stepping
from attnspec.parts.watched import Batch, Sentence

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit
    from attnspec.porting.kernel import Kernel


def _open_future_sign(attention: Attention, says: str, unless: tuple[str, ...] = ()) -> Sign:
    masking = attention.masking("masked")
    return mask_sign(masking, oracle.causal(attention.sizes.S), masking.places.lost("causal").place, says, unless)


def _move_the_diagonal(code: Code, step: int) -> Iterator[Edit]:
    """Edits that move a causal mask's diagonal by `step`: 1 shows more, and −1 less.

    The other direction is tried too, since the triangle may be transposed later.
    """
    if is_triangle(code):
        diagonal = diagonal_of(code)
        if diagonal and diagonal.number is None:
            yield from (diagonal.becomes(diagonal.plus(each)) for each in (step, -step))
        else:
            yield from (with_diagonal(code, value) for value in (("0", "-1") if "tril" in code.name else ("1", "0")))
    elif sign := code.comparison:
        for side in (side for test in code.statement.parts() if test.comparison for side in test.sides):
            if side.is_operation(ast.Add, ast.Sub) and side.sides[1].number is not None:
                yield side.only_left_side()
            elif side.number in (1, -1):
                yield side.becomes(0)
        yield code.with_operator(sign, sign[0] if sign.endswith("=") else f"{sign}=")


causal_only_in_training = Cause(
    "causal-only-in-training",
    "hazard",
    summary="The causal mask is applied in training mode alone, so a whole target that is given in evaluation "
    "mode sees its future.",
    help="apply the mask in both modes, unless evaluation always gives one token at a time with a cache.",
    wrong="mask = causal if self.training else None",
    right="mask = causal",
)


ONLY_IN_TRAINING = "hides the future in training mode, and not in evaluation mode."


@causal_only_in_training.recogniser("mask.causal")
def _is_causal_in_training_alone(attention: Attention) -> Iterator[Sign]:
    """Code that decodes one token at a time needs no mask in evaluation, and may apply it in training alone."""
    if attention.masking("masked").sees[0].all() and attention.is_causal_in_training():
        yield _open_future_sign(attention, ONLY_IN_TRAINING)


@causal_only_in_training.recogniser("mask.given")
def _takes_its_mask_in_training_alone(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    could_be_causal = attention.role != "alone" and (attention.own_mask.all() or breach.shows_future)
    if breach.mask_has_no_effect and could_be_causal and attention.is_causal_in_training():
        yield breach.sign(breach.loss.place, ONLY_IN_TRAINING)


causal_missing = Cause(
    "causal-missing",
    "fault",
    summary="A decoder sees the whole future.",
    help="pass a lower-triangular mask to the decoder's self-attention.",
    wrong="out = self.self_attention(x, x, x)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()\nout = self.self_attention(x, x, x, may_see)\n",
    defect=True,
)


WHOLE_FUTURE = "lets every position see the whole future."


@causal_missing.recogniser("mask.causal")
def _has_no_causal_mask(attention: Attention) -> Iterator[Sign]:
    if attention.masking("masked").sees[0].all():
        yield _open_future_sign(attention, WHOLE_FUTURE, unless=("cross-attention-wiring",))


@causal_missing.recogniser("mask.given")
def _is_not_handed_the_causal_mask(attention: Attention) -> Iterator[Sign]:
    breach = Breach(attention)
    if breach.mask_has_no_effect and breach.shows_future:
        yield breach.sign(breach.loss.place, WHOLE_FUTURE)


@causal_missing.recogniser("mask.given")
def _is_causal_only_with_padding(attention: Attention) -> Iterator[Sign]:
    """Hugging Face's models pass no mask when nothing is padded, and leave it to the attention to be causal."""
    padded = attention.masking("masked")
    hides_future = padded.given[0].all() and np.array_equal(padded.sees[0, 0], oracle.causal(attention.sizes.L))
    if attention.must_be_causal and attention.own_mask.all() and hides_future:
        unpadded, says = attention.masking("open"), "sees the whole future whenever no sample is padded."
        yield mask_sign(unpadded, oracle.causal(attention.sizes.L), padded.places.applied, says)


@causal_missing.recogniser("mask.training")
def _sees_the_future_in_training(attention: Attention) -> Iterator[Sign]:
    usual, training = attention.masking("masked"), attention.masking_in_training()
    if training and (training.sees & ~usual.sees)[0].any():
        place = training.places.lost("causal").place
        yield mask_sign(training, usual.sees, place, "sees the future in training mode alone.")


@causal_missing.recogniser("mask.builder")
def _builds_a_triangle_in_vain(builder: MaskBuilder) -> Iterator[Sign]:
    if builder.has_triangle and builder.allows[0].all():
        sign = builder_sign(builder, "makes a triangle, yet its mask hides no later position.")
        yield replace(sign, place=builder.joined_at)


causal_missing.deviation("causal", "lets every position see the whole future", causal=lambda n: np.ones((n, n), bool))


@causal_missing.recogniser("batch.future", "decoding.causal")
def _sees_to_the_end(part: Batch | Sentence) -> Sign | None:
    sight = uncured_look_ahead(part)
    return sees_later_sign(part, sight) if sight and sight.mask in ("none", "no triangle") else None


@causal_missing.recogniser(*CACHE_CLAUSES)
def _steps_have_no_mask(stepping: Stepping) -> Sign | None:
    says = f"passes no causal mask when it decodes: {WHAT_IT_SEES}."
    return symptom_sign(stepping, "unmasked", says)


causal_missing.mend(pass_an_unused_mask)


@causal_missing.mend
def _use_the_triangle(code: Code) -> Iterator[Edit]:
    """Join the triangle by the other operator, ask the kernel to be causal, or join in a triangle that is unused."""
    if code.is_operation(ast.BitAnd, ast.BitOr):
        yield code.with_operator("&", "|") if code.is_operation(ast.BitAnd) else code.with_operator("|", "&")
    elif code.is_call("scaled_dot_product_attention") and not code.argument(3, "attn_mask"):
        yield code.with_argument(5, "is_causal", True)
    elif isinstance(code.statement.node, ast.Assign) and not code.uses_of(name := code.target):
        later = (part for part in code.in_function() if part.is_variable and code.precedes(part))
        masks = [part for part in later if part.definition and _shared_names(part.definition, code)]
        yield from (mask.becomes(f"{mask} {sign} {name}") for mask in masks for sign in "&|")


def _shared_names(first: Code, second: Code) -> set[str]:
    return {str(part) for part in first.parts() if part.is_variable} & set(map(str, second.parts()))


causal_sees_future = Cause(
    "causal-sees-future",
    "fault",
    summary="The causal mask's diagonal is too high, so a position sees later ones.",
    help="lower the diagonal until position i sees exactly positions 0 to i.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).tril(diagonal=1)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
    defect=True,
)


@causal_sees_future.recogniser(*TRIANGLE_CLAUSES)
def _has_too_wide_a_triangle(part: Attention | MaskBuilder) -> Iterator[Sign]:
    return wrong_triangle_signs(part, "too wide", "lets position i see position i+{ahead}.")


@causal_sees_future.recogniser("mask.causal")
def _sees_some_of_the_future(attention: Attention) -> Iterator[Sign]:
    masking = attention.masking("masked")
    sees = masking.sees[0]
    ahead = max(int(key - query) for query, key in np.argwhere(sees.any(0)))
    # A wrong triangle and a disobeyed mask each have a clause of their own, whose finding explains this one.
    is_own_pattern = (sees == attention.own_mask[0]).all() and not other_triangle(sees)
    says = f"lets position i see position i+{ahead}."
    yield mask_sign(masking, np.tril(masking.sees), masking.places.built(), says, () if is_own_pattern else ANY_FAULT)


causal_sees_future.deviation("causal", "lets a position see the next one", causal=lambda n: np.tri(n, k=1, dtype=bool))


@causal_sees_future.recogniser("model.causal")
def _looks_ahead_in_training(dependence: Dependence) -> Sign | None:
    modes = dependence.causal_modes()
    if [mode for mode in modes if np.triu(dependence.reach("target", mode), 1).max() > NOTHING] == ["training"]:
        says = "lets a later token move an earlier output in training mode."
        return Sign(dependence.looks_ahead_in_training_at(), says, unless=ANY_FAULT)
    return None


@causal_sees_future.recogniser(*KERNEL_CLAUSES)
def _kernel_sees_a_later_key(kernel: Kernel) -> Sign | None:
    return kernel_leak_sign(kernel, "causal")


@causal_sees_future.recogniser("batch.future", "decoding.causal")
def _sees_past_its_triangle(part: Batch | Sentence) -> Sign | None:
    sight = uncured_look_ahead(part)
    return sees_later_sign(part, sight) if sight and sight.mask == "high triangle" else None


@causal_sees_future.recogniser("mask.built-in")
def _has_a_window_that_ends_late(attention: Attention) -> Iterator[Sign]:
    window = attention.window
    if window and 0 < window.ahead < window.behind:
        yield looking_ahead_sign(attention, f"has a window that lets position i see position i+{window.ahead}.")


causal_sees_future.mend(partial(_move_the_diagonal, step=-1))


causal_hides_self = Cause(
    "causal-hides-self",
    "fault",
    summary="The causal mask's diagonal is too low, so a position cannot see itself.",
    help="raise the diagonal until position i sees exactly positions 0 to i.",
    wrong="hidden = torch.ones(L, L, dtype=torch.bool).triu()",
    right="hidden = torch.ones(L, L, dtype=torch.bool).triu(diagonal=1)",
    defect=True,
)


@causal_hides_self.recogniser(*TRIANGLE_CLAUSES)
def _has_too_narrow_a_triangle(part: Attention | MaskBuilder) -> Iterator[Sign]:
    return wrong_triangle_signs(part, "too narrow", "hides each position from itself, so the first one sees nothing.")


causal_hides_self.deviation("causal", "hides each position from itself", causal=lambda n: np.tri(n, k=-1, dtype=bool))


causal_hides_self.mend(partial(_move_the_diagonal, step=1))


causal_flipped = Cause(
    "causal-flipped",
    "fault",
    summary="The causal mask is transposed: a position sees the future and not the past.",
    help="transpose the mask: rows are queries and columns are keys.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).triu()",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
    defect=True,
)


@causal_flipped.recogniser(*TRIANGLE_CLAUSES)
def _has_the_upper_triangle(part: Attention | MaskBuilder) -> Iterator[Sign]:
    return wrong_triangle_signs(part, "flipped", "lets each position see the later ones and not the earlier.")


causal_flipped.deviation("causal", "shows a position the future and not the past", causal=lambda n: oracle.causal(n).T)


@causal_flipped.mend
def _transpose_the_triangle(code: Code) -> Iterator[Edit]:
    if is_triangle(code):
        diagonal = diagonal_of(code)
        yield with_other_half(code) + (diagonal.becomes(-diagonal.number) if diagonal and diagonal.number else ())
    elif sign := code.comparison:
        yield code.with_operator(sign, sign.translate(str.maketrans("<>", "><")))


convolution_sees_future = Cause(
    "convolution-sees-future",
    "fault",
    summary="A convolution in a causal model reads later positions, which undoes the causal mask.",
    help="pad on the left alone, by the kernel's size less one, or use a kernel of size 1.",
    wrong="hidden = F.conv1d(x, kernel_of_3, padding=1)",
    right="hidden = F.conv1d(F.pad(x, (2, 0)), kernel_of_3)",
    defect=True,
)


@convolution_sees_future.recogniser("model.causal")
def _convolves_over_later_positions(dependence: Dependence) -> Sign | None:
    place = dependence.convolves_ahead_at()
    return Sign(place, "convolves over later positions, though its attention is causal.") if place else None
