"""Causes in a feed-forward network."""

from __future__ import annotations

from collections.abc import Iterator
from math import erf, pi, sqrt
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.layer_signs import why_chosen
from attnspec.causes.module_code import applies_an_activation, is_activation, unused_attributes
from attnspec.paper.oracle import Map, relu
from attnspec.paper.tolerance import is_affine
from attnspec.parts.feed_forwards import FeedForward
from attnspec.parts.layers import Layer
from attnspec.parts.replaceable import witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _is_linear_map(code: Code) -> bool:
    return code.is_call() and (code.built_as or code.name) in ("Linear", "Conv1d")


def _first_map(second: Code) -> Code | None:
    """The nearest linear map whose result goes into this call."""
    return next((part for part in second.upstream() if part != second and _is_linear_map(part)), None)


ffn_activation_last = Cause(
    "ffn-activation-last",
    "fault",
    summary="An activation follows the feed-forward network's second map.",
    help="apply the activation between the two linear maps only.",
    wrong="out = F.relu(self.w_2(self.w_1(x)))",
    right="out = self.w_2(F.relu(self.w_1(x)))",
    explains=("ffn-other-activation",),
    published="the Molecule Attention Transformer",
)
ffn_activation_last.deviation("feed_forward", "applies ReLU after both maps", finish=relu)
ffn_activation_last.deviation(
    "feed_forward", "applies ReLU after the second map only", activation=np.asarray, finish=relu
)


@ffn_activation_last.recogniser("ffn.relu")
def _ends_in_activation(network: FeedForward) -> Sign | None:
    if not is_affine(network.after_maps.run, network.after_maps.width):
        return Sign(
            network.after_maps.place,
            "applies an activation after its last linear map.",
            experiment=lambda: witness("no activation there", network.moved_by_a_plain_end()),
            meant=lambda: why_chosen(network.setting_of_end),
        )
    return None


@ffn_activation_last.mend
def _activate_between_the_maps(code: Code) -> Iterator[Edit]:
    if code.is_call("Sequential"):
        maps, activations = (list(filter(test, code.arguments)) for test in (_is_linear_map, is_activation))
        if maps and activations:
            moved = maps[0].followed_by(f", {activations[0]}") if len(activations) == 1 else ()
            yield moved + code.without(activations[-1])
    elif applies_an_activation(code) and (second := code.arguments[0]).is_call() and (first := _first_map(second)):
        if any(map(is_activation, second.upstream())):
            yield code.becomes(second)
        elif first in code.parts() and code.callee.precedes(second):
            yield code.becomes(str(second).replace(str(first), f"{code.callee}({first})", 1))


ffn_no_activation = Cause(
    "ffn-no-activation",
    "fault",
    summary="The feed-forward network has no activation, so it is one linear map.",
    help="put a ReLU between the two linear maps.",
    wrong="out = self.w_2(self.w_1(x))",
    right="out = self.w_2(F.relu(self.w_1(x)))",
)
ffn_no_activation.deviation("feed_forward", "has no activation between its two maps", activation=np.asarray)


@ffn_no_activation.recogniser("ffn.relu")
def _is_linear(network: FeedForward) -> Sign | None:
    if is_affine(network.between_maps.run, network.between_maps.width):
        return Sign(
            network.place,
            "has no activation, so its two maps are one linear map.",
            experiment=lambda: witness("a ReLU between them", network.moved_by_a_relu()),
        )
    return None


@ffn_no_activation.mend
def _activate_the_hidden_units(code: Code) -> Iterator[Edit]:
    """Put in the activation that the class has and does not use, or else the paper's."""
    yield from code.results_kept()
    if code.is_call("Sequential") and (first := next(filter(_is_linear_map, code.arguments), None)):
        yield first.followed_by(f", {code.spelt('torch.nn.ReLU')}()")
    elif first := _first_map(code):
        spares = unused_attributes(code).items()
        own = [name for name, place in spares if place.assigned and is_activation(place.assigned)]
        yield first.becomes(f"{own[0] if own else code.spelt('torch.relu')}({first})")


ffn_other_activation = Cause(
    "ffn-other-activation",
    "variant",
    summary="The feed-forward network uses another activation than ReLU, such as GELU or a gate.",
    help="to match the paper, use ReLU.",
    wrong="out = self.w_2(F.gelu(self.w_1(x)))",
    right="out = self.w_2(F.relu(self.w_1(x)))",
)
ACTIVATIONS: dict[str, Map] = {
    "GELU": lambda x: x * (1 + np.vectorize(erf)(x / sqrt(2))) / 2,
    "GELU's tanh form": lambda x: x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2,
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "leaky ReLU": lambda x: np.maximum(0.01 * x, x),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "squared ReLU": lambda x: relu(x) ** 2,
    "tanh": np.tanh,
}
for name, activation in ACTIVATIONS.items():
    ffn_other_activation.deviation("feed_forward", f"uses {name} in place of ReLU", activation=activation)


@ffn_other_activation.recogniser("ffn.relu")
def _is_gated_or_elementwise(network: FeedForward) -> Sign | None:
    activate, hidden = network.between_maps.run, np.linspace(-3, 3, network.between_maps.width)
    one_changed = np.append(hidden[:-1], 1.0)
    if network.is_gated or np.count_nonzero(activate(one_changed) != activate(hidden)) <= 1:
        return Sign(network.place, "has another activation than ReLU.")
    return None


@ffn_other_activation.recogniser("ffn.gate")
def _joins_its_branches_otherwise(network: FeedForward) -> Sign:
    return Sign(network.place, "has another activation than ReLU.")


ffn_mixture = Cause(
    "ffn-mixture",
    "variant",
    summary="A router sends each position to a few of several feed-forward networks.",
    help="keep it if it is deliberate; the paper has one feed-forward network in each layer.",
    wrong="weights, chosen = router(x).softmax(-1).topk(2)",
    right="x = norm(x + feed_forward(x))",
)


@ffn_mixture.recogniser("ffn.one-network")
def _has_router(layer: Layer) -> list[Sign]:
    says = "routes each position to some of several experts."
    return [Sign(sublayer.places.in_layer, says) for sublayer in layer.sublayers if sublayer.is_mixture]


ffn_convolution = Cause(
    "ffn-convolution",
    "variant",
    summary="The feed-forward network convolves over neighbouring positions, as in FastSpeech.",
    help="to match the paper, use a kernel of size 1.",
    wrong="self.w_1 = nn.Conv1d(d_model, d_ff, kernel_size=3, padding=1)",
    right="self.w_1 = nn.Conv1d(d_model, d_ff, kernel_size=1)",
)


@ffn_convolution.recogniser("ffn.position-wise")
def _reads_neighbours(network: FeedForward) -> Sign | None:
    place = network.convolves_at()
    return Sign(place, "convolves over several positions.") if place else None


ffn_no_bias = Cause(
    "ffn-no-bias",
    "variant",
    summary="The feed-forward network has neither of its biases.",
    help="to match the paper, add b_1 and b_2.",
    wrong="out = np.maximum(0, x @ w_1) @ w_2",
    right="out = np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2",
)
ffn_no_bias.deviation("feed_forward", "leaves out both feed-forward biases", linear=lambda x, w, b: x @ w)


@unexplained.recogniser("ffn.relu")
def _mixes_hidden_units(network: FeedForward) -> Sign:
    return Sign(network.place, "first differs at the activation, which mixes the hidden units.")
