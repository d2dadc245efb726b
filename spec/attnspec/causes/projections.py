"""Causes on the way from the inputs to Q, K and V."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import isclose
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.additions import addition_signs
from attnspec.causes.attention_witnesses import with_papers_step
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.module_code import applies_an_activation, build_each_anew
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Weights, relu
from attnspec.paper.tolerance import close, is_affine
from attnspec.parts.attention import Attention
from attnspec.parts.projections import Projection

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _unprojected_signs(attention: Attention) -> Iterator[Sign]:
    missing = [p for p in attention.projections if not p.projected and attention.needs_projections]
    for p in missing[:1]:
        how = "and drops the projection that it computes" if p.places.dropped_map else "with no projection"
        yield Sign(p.places.dropped_map or p.places.map, f"uses its input as {p.name}, {how}.")


def _changed_projections(attention: Attention) -> list[Projection]:
    """Those of Q, K and V that are changed after their map, by something else than a clip or a rotation."""
    return [p for p in attention.projections if not (p.is_plain or p.is_clipped or p.turn)]


def wrong_sequence_signs(attention: Attention) -> Iterator[Sign]:
    """A sign for the first of Q, K and V that comes from the wrong sequence."""
    _, k, v = projections = attention.projections
    for wrong in [p for p in projections if p.reads != p.should_read][:1]:
        reads = ", ".join(f"{p.name} from {p.reads}" for p in projections)
        place, product = wrong.places.map, attention.places.product
        if attention.role == "cross" and wrong.name == "Q" and place.component != product.component:
            # A map in the encoder is right to read the memory. The mistake is to use its result as Q.
            place = product
        # A layer's output that is passed on as the memory no longer looks like one.
        unless = ("layers-not-chained",) if attention.role == "decoder" and k.reads == v.reads else ()
        says = f"computes {reads}; {wrong.name} should come from {wrong.should_read}."
        experiment = with_papers_step(attention, "inputs")
        yield Sign(attention.places.inputs_passed or place, says, unless=unless, experiment=experiment)


qk_norm = Cause(
    "qk-norm",
    "variant",
    summary="Queries and keys are normalised before their product. The rest of the attention is checked without that.",
    help="to match the paper, use the projected queries and keys as they are.",
    wrong="scores = self.q_norm(q) @ self.k_norm(k).transpose(-2, -1) / math.sqrt(d_k)",
    right="scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)",
)


@qk_norm.recogniser("heads.projections", alongside=True)
def _normalises_q_or_k(attention: Attention) -> Iterator[Sign]:
    return addition_signs(attention, "qk-norm", "normalises its queries and keys before their product.")


@qk_norm.recogniser("attention.scale", "attention.variance")
def _scales_normalised_vectors(attention: Attention) -> Iterator[Sign]:
    """Any scale may be meant for vectors of length 1.

    A norm that keeps the variance needs no other scale, so there the usual wrong scales are still faults.
    """
    norms = [addition for addition in attention.additions if addition.kind == "qk-norm"]
    factor, s = attention.other_factor, attention.sizes
    if factor is None or not norms:
        return
    slips = (1, s.d_model**-0.5, (s.h * s.d_k) ** -0.5, 1 / s.d_k, s.d_k**0.5, s.h**-0.5)
    if not all(norm.keeps_variance for norm in norms) or not any(isclose(factor, x, rel_tol=1e-4) for x in slips):
        yield Sign(attention.places.scale_set(), "normalises its queries and keys, and has a scale of its own.")


pe_relative = Cause(
    "pe-relative",
    "variant",
    summary="Positions enter as a bias on the scores, as in T5, ALiBi and Shaw et al.",
    help="to match the paper, add sinusoids to the embeddings instead.",
    wrong="scores = scores + self.bias(key_position - query_position)",
    right="x = embedded + self.pe[:L]",
)


@pe_relative.recogniser("attention.no-bias")
def _has_a_position_bias(attention: Attention) -> Iterator[Sign]:
    is_finite = np.isfinite(attention.uneven_bias).all()
    if is_finite and (attention.scoring.bias_is_learned or _bias_depends_on_distance(attention)):
        yield Sign(attention.places.scores, "adds a position bias to its scores.")


def _bias_depends_on_distance(attention: Attention) -> bool:
    """Whether the bias's step from one key to the next stays the same when query and key both move on by one."""
    steps = np.diff(attention.uneven_bias, axis=-1)
    is_visible = attention.visible[..., :-1] & attention.visible[..., 1:]
    both = is_visible[..., :-1, :-1] & is_visible[..., 1:, 1:]
    return close(steps[..., :-1, :-1][both], steps[..., 1:, 1:][both])


@pe_relative.recogniser("attention.scale", "attention.variance", before=("qk-norm",))
def _scales_for_position_terms(attention: Attention) -> Iterator[Sign]:
    """With n terms in a score, one for the content and the rest for positions, DeBERTa divides by √(n·d_k)."""
    factor, d_k = attention.other_factor or 0, attention.sizes.d_k
    if attention.scoring.bias_is_learned and any(isclose(factor, (n * d_k) ** -0.5, rel_tol=1e-4) for n in (2, 3)):
        says = "adds terms for the positions to its scores, and scales for their number."
        yield Sign(attention.places.scale_set(), says)


projection_missing = Cause(
    "projection-missing",
    "fault",
    summary="An attention uses its inputs as Q, K and V, without projecting them.",
    help="pass each of the three through a linear map of its own, and attend with the results.",
    wrong="out = attention(x, x, x)",
    right="out = attention(self.w_q(x), self.w_k(x), self.w_v(x))",
)


@projection_missing.recogniser("heads.projections")
def _projects_nothing(attention: Attention) -> Iterator[Sign]:
    if not any(p.projected for p in attention.projections):
        yield from _unprojected_signs(attention)


norm_on_queries = Cause(
    "norm-on-queries",
    "fault",
    summary="Q reads the normalised sequence, while K and V read it as it was.",
    help="normalise once, and hand the result to the attention as its queries, keys and values.",
    wrong="x = x + self.attention(self.norm(x), x, x)",
    right="y = self.norm(x)\nx = x + self.attention(y, y, y)\n",
    published="SASRec",
)


@norm_on_queries.recogniser("heads.inputs")
def _normalises_only_its_queries(attention: Attention) -> Iterator[Sign]:
    if attention.norms_only_queries and attention.role not in ("decoder", "cross"):
        place = attention.places.inputs_passed or attention.projections[1].places.map
        says = "normalises the input of its queries, and not of its keys and values."
        yield Sign(place, says, experiment=with_papers_step(attention, "inputs"))


qk_shared = Cause(
    "qk-shared",
    "variant",
    summary="A flag makes Q and K share one projection, as in Reformer.",
    help="to match the paper, give the queries a projection of their own.",
    wrong="q = self.w_k(x) if self.share_qk else self.w_q(x)",
    right="q = self.w_q(x)",
)


@qk_shared.recogniser("heads.inputs")
def _shares_a_map_on_request(attention: Attention) -> Iterator[Sign]:
    q, k, v = attention.projections
    is_otherwise_right = not k.shares_weights_with(v) and all(p.reads == p.should_read for p in (q, k, v))
    if attention.twins == (q, k) and is_otherwise_right and (reason := attention.why_twins()):
        yield Sign(q.places.map, f"computes Q and K with the same weights. That is taken to be meant, since {reason}.")


qkv_mixed_up = Cause(
    "qkv-mixed-up",
    "fault",
    summary="Q, K or V uses another's input or weights.",
    help="give each of Q, K and V its own input and its own projection.",
    wrong="q, k, v = self.w_q(query), self.w_k(key), self.w_k(value)",
    right="q, k, v = self.w_q(query), self.w_k(key), self.w_v(value)",
)


qkv_mixed_up.recogniser("heads.projections")(_unprojected_signs)
qkv_mixed_up.recogniser("heads.inputs")(wrong_sequence_signs)


@qkv_mixed_up.recogniser("heads.inputs")
def _uses_one_matrix_twice(attention: Attention) -> Iterator[Sign]:
    if attention.twins:
        first, second = attention.twins
        if first.weights_named_for == {second.name} and first.places.map != second.places.map:
            yield Sign(first.places.map, f"computes {first.name} with the weights of {second.name}.")
        else:
            yield Sign(second.places.first_own_step, f"computes {second.name} with the weights of {first.name}.")


def _with_inputs(order: str, q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
    given = {"q": q, "k": k, "v": v}
    return given[order[0]], given[order[1]], given[order[2]], w


def _with_weights(order: str, q: Array, k: Array, v: Array, w: Weights) -> oracle.Wiring:
    pairs = list(zip("qkv", order, strict=True))
    return q, k, v, w._replace(**{f"{p}_{own}": getattr(w, f"{p}_{used}") for own, used in pairs for p in "wb"})


for order in ("qkk", "qvv", "qqv", "qkq", "kkv", "qqq", "qvk", "kqv"):
    inputs, weights = ", ".join(order), ", ".join(f"w_{used}" for used in order)
    qkv_mixed_up.deviation("inputs", f"makes Q, K and V from the inputs {inputs}", wire=partial(_with_inputs, order))
    qkv_mixed_up.deviation("heads", f"makes Q, K and V with the weights {weights}", wire=partial(_with_weights, order))


@qkv_mixed_up.mend
def _use_what_is_left_over(code: Code) -> Iterator[Edit]:
    return code.with_unused_names()


qkv_mixed_up.mend(build_each_anew)


projection_nonlinear = Cause(
    "projection-nonlinear",
    "fault",
    summary="An activation follows one of the attention's projections. A clip, or a norm on V, is a variant.",
    help="remove the activation: the four projections are linear.",
    wrong="q = F.relu(self.w_q(x))",
    right="q = self.w_q(x)",
    published="OLMo and Gemma 3n",
)


@projection_nonlinear.recogniser("heads.projections", before=("projection-missing",), alongside=True)
def _clips_or_normalises(attention: Attention) -> Iterator[Sign]:
    for p in (p for p in attention.projections if p.is_clipped):
        yield Sign(p.places.change, f"clips {p.name}.", meant=lambda: "a clip at both ends is no activation")
    for sign in addition_signs(attention, "v-norm", "normalises V."):
        yield replace(sign, meant=lambda: "a norm is no activation")


@projection_nonlinear.recogniser("heads.projections")
def _has_a_nonlinear_q_k_or_v(attention: Attention) -> Iterator[Sign]:
    for p in _changed_projections(attention)[:1]:
        if not p.is_linear:
            says = f"passes {p.name} through a function that is not linear."
            yield Sign(p.places.change, says, experiment=with_papers_step(attention, p.name), is_never_meant=True)


@projection_nonlinear.recogniser("heads.output", before=("output-projection-missing",))
def _has_a_nonlinear_output(attention: Attention) -> Iterator[Sign]:
    heads = attention.heads
    if not is_affine(lambda flat: attention.joining.run(flat.reshape(heads.shape)), heads.size):
        yield Sign(
            attention.places.output, "passes its output through a function that is not linear.", is_never_meant=True
        )


projection_nonlinear.deviation("heads", "applies ReLU to Q, K and V", project=lambda x, w, b: relu(x @ w + b))
projection_nonlinear.deviation("heads", "applies tanh to Q, K and V", project=lambda x, w, b: np.tanh(x @ w + b))
projection_nonlinear.deviation("heads", "applies ReLU after W^O", output=lambda x, w, b: relu(x @ w + b))


@projection_nonlinear.mend
def _drop_the_activation(code: Code) -> Iterator[Edit]:
    if applies_an_activation(code):
        yield code.becomes(code.arguments[0])


@unexplained.recogniser("heads.projections")
def _changes_a_projection(attention: Attention) -> Iterator[Sign]:
    for p in _changed_projections(attention)[:1]:
        says = f"first differs at the projections: {p.name} is changed after its map."
        yield Sign(p.places.change, says, experiment=with_papers_step(attention, p.name))
