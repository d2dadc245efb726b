"""Causes in how sub-layers, norms and layers are joined."""

from functools import partial

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper.oracle import Array, Map

residual_missing = Cause(
    "residual-missing",
    "fault",
    summary="A sub-layer has no skip connection.",
    help="add the sub-layer's input to its output.",
    wrong="x = self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
SUBLAYERS = {"any sub-layer": (1, 2, 3), "sub-layer 1": (1,), "sub-layer 2": (2,), "sub-layer 3": (3,)}


def _no_skip_at(numbers: tuple[int, ...], inputs: list[Array]) -> Array:
    return 0 * inputs[-1] if len(inputs) in numbers else inputs[-1]


for where, numbers in SUBLAYERS.items():
    residual_missing.deviation("layer", f"has no skip around {where}", skip=partial(_no_skip_at, numbers))

residual_wrong_input = Cause(
    "residual-wrong-input",
    "fault",
    summary="A skip connection adds a stale, overwritten or normalised tensor.",
    help="add the tensor that entered this sub-layer, as it was before any pre-norm.",
    wrong="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(x + self.feed_forward(y))\n",
    right="y = self.norm_1(x + self.attention(x))\nz = self.norm_2(y + self.feed_forward(y))\n",
)
residual_wrong_input.deviation("layer", "adds the layer's input at every skip", skip=lambda inputs: inputs[0])
residual_wrong_input.deviation("layer", "adds the previous sub-layer's input", skip=lambda inputs: inputs[-2:][0])
residual_wrong_input.deviation(
    "layer",
    "adds the normalised input at each skip",
    add_and_norm=lambda x, skip, sublayer, norm: norm(skip) + sublayer(norm(x)),
)

residual_scaled = Cause(
    "residual-scaled",
    "variant",
    summary="The skip or the branch is scaled before the sum, as in DeepNorm, ReZero and LayerScale.",
    help="to match the paper, add the input and the sub-layer's output unscaled.",
    wrong="x = self.norm(alpha * x + self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)

norm_on_branch = Cause(
    "norm-on-branch",
    "fault",
    summary="The norm is on the branch, x + LayerNorm(Sublayer(x)), and not on the sum.",
    help="normalise the sum: LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.norm(self.sublayer(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
norm_on_branch.deviation(
    "layer",
    "computes x + LayerNorm(Sublayer(x))",
    add_and_norm=lambda x, skip, sublayer, norm: skip + norm(sublayer(x)),
)

norm_missing = Cause(
    "norm-missing",
    "fault",
    summary="A sub-layer has no norm.",
    help="wrap the sub-layer as LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.sublayer(x)",
    right="x = self.norm(x + self.sublayer(x))",
)


def _no_norm_at(numbers: tuple[int, ...], norms: list[Map]) -> list[Map]:
    return [np.asarray if number in numbers else norm for number, norm in enumerate(norms, 1)]


norm_missing.deviation("norm", "applies the gain and the bias, and does not normalise", norm=lambda x, g, b: g * x + b)
for where, numbers in SUBLAYERS.items():
    norm_missing.deviation("layer", f"has no norm for {where}", norms=partial(_no_norm_at, numbers))

norm_shared = Cause(
    "norm-shared",
    "fault",
    summary="One norm's gain and bias serve several sub-layers.",
    help="build one LayerNorm for each sub-layer.",
    wrong="x = self.norm(x + self.attention(x))\nx = self.norm(x + self.feed_forward(x))\n",
    right="x = self.norm_1(x + self.attention(x))\nx = self.norm_2(x + self.feed_forward(x))\n",
)
norm_shared.deviation("layer", "uses the first norm for every sub-layer", norms=lambda norms: norms[:1] * len(norms))

attention_shared = Cause(
    "attention-shared",
    "fault",
    summary="One module serves both self-attention and cross-attention.",
    help="build a second attention module for the cross-attention.",
    wrong="x = self.norm_1(x + self.attention(x, x, x))\nx = self.norm_2(x + self.attention(x, memory, memory))\n",
    right="x = self.norm_1(x + self.self_attention(x, x, x))\n"
    "x = self.norm_2(x + self.cross_attention(x, memory, memory))\n",
)
attention_shared.deviation(
    "cross_attention", "uses self-attention's weights twice", cross=lambda x, memory, own, _: (x, memory, memory, own)
)

pre_norm = Cause(
    "pre-norm",
    "variant",
    summary="The norm comes before each sub-layer, not after the sum.",
    help="to match the paper, normalise the sum: LayerNorm(x + Sublayer(x)).",
    wrong="x = x + self.sublayer(self.norm(x))",
    right="x = self.norm(x + self.sublayer(x))",
)
pre_norm.deviation(
    "layer",
    "computes x + Sublayer(LayerNorm(x))",
    add_and_norm=lambda x, skip, sublayer, norm: skip + sublayer(norm(x)),
)

extra_norm = Cause(
    "extra-norm",
    "variant",
    summary="A layer has more norms than sub-layers, as in sandwich and sub-layer norms.",
    help="to match the paper, keep one norm for each sub-layer.",
    wrong="x = x + self.norm_out(self.sublayer(self.norm_in(x)))",
    right="x = self.norm(x + self.sublayer(x))",
)

parallel_sublayers = Cause(
    "parallel-sublayers",
    "variant",
    summary="Attention and the feed-forward network read the same input, side by side.",
    help="to match the paper, feed the attention sub-layer's output to the feed-forward network.",
    wrong="y = self.norm(x)\nx = x + self.attention(y) + self.feed_forward(y)\n",
    right="x = self.norm_1(x + self.attention(x))\nx = self.norm_2(x + self.feed_forward(x))\n",
)

layers_shared = Cause(
    "layers-shared",
    "fault",
    summary="One layer object is repeated, so every layer has the same weights.",
    help="build a new layer, or a deep copy, for each place in the stack.",
    wrong="self.layers = nn.ModuleList([EncoderLayer(d_model)] * N)",
    right="self.layers = nn.ModuleList(EncoderLayer(d_model) for _ in range(N))",
)

layers_not_chained = Cause(
    "layers-not-chained",
    "fault",
    summary="A layer's output does not feed the next layer.",
    help="pass each layer the output of the one before it.",
    wrong="for layer in self.layers:\n    out = layer(x)\n",
    right="for layer in self.layers:\n    x = layer(x)\n",
)

final_norm = Cause(
    "final-norm",
    "variant",
    summary="A norm follows the last layer of a stack.",
    help="to match the paper, return the last layer's output as it is.",
    wrong="return self.norm(self.layers(x))",
    right="return self.layers(x)",
)

dropout_placement = Cause(
    "dropout-placement",
    "variant",
    summary="Dropout is not where §5.4 puts it: on each sub-layer's output, and on embeddings plus positions.",
    help="to match the paper, drop out each sub-layer's output before the sum, and embeddings plus positions.",
    wrong="x = self.dropout(self.norm(x + self.sublayer(x)))",
    right="x = self.norm(x + self.dropout(self.sublayer(x)))",
)
