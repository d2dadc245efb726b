"""Causes in a feed-forward network."""

from math import erf, pi, sqrt

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper.oracle import Map, relu

ffn_activation_last = Cause(
    "ffn-activation-last",
    "fault",
    summary="An activation follows the feed-forward network's second map.",
    help="apply the activation between the two linear maps only.",
    wrong="out = F.relu(self.w_2(self.w_1(x)))",
    right="out = self.w_2(F.relu(self.w_1(x)))",
)
ffn_activation_last.deviation("feed_forward", "applies ReLU after both maps", finish=relu)
ffn_activation_last.deviation(
    "feed_forward", "applies ReLU after the second map only", activation=np.asarray, finish=relu
)

ffn_no_activation = Cause(
    "ffn-no-activation",
    "fault",
    summary="The feed-forward network has no activation, so it is one linear map.",
    help="put a ReLU between the two linear maps.",
    wrong="out = self.w_2(self.w_1(x))",
    right="out = self.w_2(F.relu(self.w_1(x)))",
)
ffn_no_activation.deviation("feed_forward", "has no activation between its two maps", activation=np.asarray)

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

ffn_mixture = Cause(
    "ffn-mixture",
    "variant",
    summary="A router sends each position to a few of several feed-forward networks. The experts' insides are not"
    " checked.",
    help="keep it if it is deliberate; the paper has one feed-forward network in each layer.",
    wrong="weights, chosen = router(x).softmax(-1).topk(2)",
    right="x = norm(x + feed_forward(x))",
)

ffn_no_bias = Cause(
    "ffn-no-bias",
    "variant",
    summary="The feed-forward network has neither of its biases.",
    help="to match the paper, add b_1 and b_2.",
    wrong="out = np.maximum(0, x @ w_1) @ w_2",
    right="out = np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2",
)
ffn_no_bias.deviation("feed_forward", "leaves out both feed-forward biases", linear=lambda x, w, b: x @ w)
