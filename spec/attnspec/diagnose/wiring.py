"""Causes in how sub-layers, layers and stacks are joined."""

from collections.abc import Callable, Iterator
from functools import wraps
from itertools import combinations

import numpy as np

from attnspec.diagnose.common import said
from attnspec.paper.tolerance import close
from attnspec.parts.layers import Layer, Stack, Sublayer
from attnspec.rules import ANY_FAULT, Diagnosis

Why = Callable[[Layer], Iterator[Diagnosis]]


def _if_finite(why: Why) -> Why:
    """NaN equals nothing, so a layer that is full of it would seem to be wired wrongly everywhere."""

    @wraps(why)
    def guarded(layer: Layer) -> Iterator[Diagnosis]:
        if all(np.isfinite(s.x).all() and np.isfinite(s.output).all() for s in layer.sublayers):
            yield from why(layer)
        else:
            yield said("unexplained", layer.place, "has values that are not finite in a layer.", *ANY_FAULT)

    return guarded


def reads_x(sublayer: Sublayer) -> bool:
    return close(sublayer.input if sublayer.normed_from is None else sublayer.normed_from, sublayer.x)


def adds_x(sublayer: Sublayer) -> bool:
    return (
        sublayer.sum is not None
        and sublayer.x.shape == sublayer.output.shape
        and close(sublayer.sum, sublayer.x + sublayer.output)
    )


def _is_weighted(s: Sublayer) -> bool:
    """a · x + b · Sublayer(x), in one sum."""
    if s.sum is None or s.extra_terms or not s.x.shape == s.output.shape == s.sum.shape:
        return False
    terms = np.stack([s.x.ravel(), s.output.ravel()], 1)
    factors = np.linalg.lstsq(np.nan_to_num(terms), np.nan_to_num(s.sum.ravel()))[0]
    return bool((factors > 1e-3).all()) and close(terms @ factors, s.sum.ravel())


@_if_finite
def order(layer: Layer) -> Iterator[Diagnosis]:
    if layer.parallel:
        yield said("parallel-sublayers", layer.sublayers[0].place, "runs its attention and feed-forward side by side.")
        return
    for sublayer in layer.sublayers:
        if not reads_x(sublayer):
            text = f"gives its {sublayer.kind} another tensor than the previous sub-layer's result."
            cause = "cross-attention-wiring" if sublayer.kind == "cross-attention" else "layers-not-chained"
            stale_skip = sublayer.skip is not None and not close(sublayer.skip, sublayer.x)
            yield said(
                "residual-wrong-input" if stale_skip and sublayer.entangled else cause,
                sublayer.place,
                text,
                *["cross-attention-wiring"] * (sublayer.kind == "feed-forward"),
            )


@_if_finite
def residual(layer: Layer) -> Iterator[Diagnosis]:
    if layer.parallel:
        yield from order(layer)
        return
    for s in layer.sublayers:
        if adds_x(s):
            continue
        if s.sum is None:
            yield said("residual-missing", s.sum_place, f"does not add the input of its {s.kind} to the output.")
        elif s.gated:
            yield said("residual-scaled", s.sum_place, "weights its residual sum with a learned factor.")
        elif _is_weighted(s):
            yield said("residual-scaled", s.sum_place, "weights its residual sum with a constant factor.")
        elif s.normed_output is not None and s.x.shape == s.sum.shape and close(s.sum, s.x + s.normed_output):
            if s.normed_from is None and not s.norm_after:
                yield said("norm-on-branch", s.sum_place, f"computes x + LayerNorm(Sublayer(x)) around its {s.kind}.")
            else:
                yield said("extra-norm", s.sum_place, f"has a second norm, on the output of its {s.kind}.")
        elif (
            not reads_x(s) and s.skip is not None and close(s.skip, s.input if s.normed_from is None else s.normed_from)
        ):
            yield from order(layer)
        elif s.skip is not None and close(s.skip, s.x) and not s.extra_terms:
            text = f"first differs at the sum after its {s.kind}: it is not x + Sublayer(x)."
            yield said("unexplained", s.sum_place, text, "dropout-in-eval")
        else:
            what = (
                "the normalised input"
                if s.skip is not None and close(s.skip, s.input)
                else "another tensor than its input"
            )
            what = "its input twice" if s.skip_twice else "a second tensor" if s.extra_terms else what
            swapped = ["cross-attention-wiring"] * (s.kind == "cross-attention")  # its skip may follow its queries
            yield said("residual-wrong-input", s.sum_place, f"adds {what} to the output of its {s.kind}.", *swapped)


@_if_finite
def norms(layer: Layer) -> Iterator[Diagnosis]:
    for s in layer.sublayers:
        if s.normed_from is not None:
            yield said("pre-norm", s.place_in_layer, "normalises before each sub-layer, not after the sum.")
        elif s.normed_output is not None:
            yield from residual(layer)
        elif not s.norm_after and s.dropped_norm:
            yield said("norm-missing", s.dropped_norm, f"computes a norm for its {s.kind} and drops the result.")
        elif not s.norm_after:
            yield said("norm-missing", s.sum_place, f"has no norm for its {s.kind}.")


def mixture(layer: Layer) -> Iterator[Diagnosis]:
    place = next(sublayer for sublayer in layer.sublayers if sublayer.routed).place_in_layer
    yield said("ffn-mixture", place, "routes each position to some of several experts, whose insides are not checked.")


def extra_norms(layer: Layer) -> Iterator[Diagnosis]:
    yield said("extra-norm", layer.extra_norms[0], "has a norm that the paper has not.")


def dropout(layer: Layer) -> Iterator[Diagnosis]:
    sublayer = next(s for s in layer.sublayers if s.dropped != ["branch"])
    what = "the sum" if "stream" in sublayer.dropped else "nothing"
    yield said(
        "dropout-placement",
        sublayer.dropped_at,
        f"drops out {what} after its {sublayer.kind}; the paper drops the output.",
    )


def chain(stack: Stack) -> Iterator[Diagnosis]:
    for joint, place in stack.joints:
        if joint == "norm":
            yield said("extra-norm", place, "has a norm between its layers.")
        elif joint == "broken":
            yield said("layers-not-chained", place, "drops a layer's output: it does not feed what follows.")
        elif joint == "aside":  # it is used, so nothing is dropped; a decoder that is given its inputs swapped does so
            text = "gives a layer another tensor than the previous layer's output."
            yield said("layers-not-chained", place, text, "cross-attention-wiring")
        elif joint == "added":
            yield said("residual-wrong-input", place, "adds an earlier tensor to a layer that has its own residual.")
        elif joint == "weighted":
            yield said("residual-scaled", place, "mixes an earlier tensor into a layer's input, by learned factors.")
        elif joint == "changed":
            yield said("unexplained", place, "first differs between two layers: one's output is changed on the way.")


def shared(stack: Stack) -> Iterator[Diagnosis]:
    """Yields nothing if every sub-layer and norm has parameters of its own."""
    numbered = [(i, s) for i, layer in enumerate(stack.layers) for s in layer.sublayers]
    repeated, blamed = set(), set()
    for (i, a), (j, b) in combinations(numbered, 2):
        if a.weights and a.weights == b.weights:
            if i == j:
                repeated.add((i, j))
                yield said(
                    "attention-shared", b.made_at(b.place), f"uses one module for its {a.kind} and its {b.kind}."
                )
            elif a.kind == b.kind and (i, j) not in repeated:
                repeated.add((i, j))
                whole = all(
                    x.weights == y.weights
                    for x, y in zip(stack.layers[i].sublayers, stack.layers[j].sublayers, strict=False)
                )
                blamed.add(line := b.made_at(stack.layers[j].place if whole else b.place))
                yield said("layers-shared", line, f"has the same parameters in layers {i + 1} and {j + 1}.")
    for (i, a), (j, b) in combinations(numbered, 2):
        for weights, place in b.norms:
            first = [other for other, _ in a.norms]
            if weights and weights in first and (i, j) not in repeated and place() not in blamed:
                yield said("norm-shared", place(), "uses one norm, with one gain and bias, for several sub-layers.")
                return


def final_norm(stack: Stack) -> Iterator[Diagnosis]:
    yield said("final-norm", stack.final_norm or stack.place, "has a norm after its last layer.")


def memory(stack: Stack) -> Iterator[Diagnosis]:
    for place, right in stack.memory:
        if not right:
            yield said(
                "cross-attention-wiring", place, "gives its cross-attention something else than the encoder's output."
            )
            return
    layer = next(layer for layer in stack.layers if all(s.kind != "cross-attention" for s in layer.sublayers))
    attentions = [s for s in layer.sublayers if s.kind != "feed-forward"]
    place = attentions[-1].place if len(attentions) > 1 else layer.sublayers[-1].place
    yield said(
        "cross-attention-wiring",
        place,
        "never attends to the encoder's output.",
        "qkv-mixed-up",
        "cross-attention-wiring",
    )
