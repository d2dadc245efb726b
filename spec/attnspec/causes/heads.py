"""Causes in how heads are split and joined."""

from attnspec.causes.cause import Cause
from attnspec.paper.oracle import Array, Steps

attention_batch_axis = Cause(
    "attention-batch-axis",
    "fault",
    summary="Attention runs across the samples of a batch, not across positions.",
    help="make the data and the attention agree on which axis is the batch.",
    wrong="self.attention = nn.MultiheadAttention(d_model, h)  # takes (L, B, d_model)\n"
    "out, _ = self.attention(x, x, x)  # x is (B, L, d_model)\n",
    right="self.attention = nn.MultiheadAttention(d_model, h, batch_first=True)\nout, _ = self.attention(x, x, x)\n",
    defect=True,
)

heads_split = Cause(
    "heads-split",
    "fault",
    summary="The split into heads mixes positions with heads.",
    help="split the last axis into (h, d_k) first, then transpose.",
    wrong="q = q.view(B, h, L, d_k)",
    right="q = q.view(B, L, h, d_k).transpose(1, 2)",
    defect=True,
)
heads_split.deviation(
    "heads",
    "reshapes straight to (B, h, L, d_k), which mixes positions with heads",
    split=lambda x, h: x.reshape(len(x), h, x.shape[1], -1),
)

heads_share_projection = Cause(
    "heads-share-projection",
    "fault",
    summary="The input is sliced first, and every head uses the same small matrix.",
    help="project the whole d_model vector, then split it into heads.",
    wrong="self.w_q = nn.Linear(d_k, d_k)\nq = self.w_q(x.view(B, L, h, d_k))\n",
    right="self.w_q = nn.Linear(d_model, h * d_k)\nq = self.w_q(x).view(B, L, h, d_k)\n",
)


def _one_matrix_for_all(x: Array, w: Array, b: Array, h: int, steps: Steps) -> Array:
    sliced = steps.split(x, h)
    width = sliced.shape[-1]
    return steps.project(sliced, w[:width, :width], b[:width])


heads_share_projection.deviation(
    "heads", "slices its input into heads that share one matrix", heads=_one_matrix_for_all
)

grouped_query = Cause(
    "grouped-query",
    "variant",
    summary="Several query heads share one head of keys and values.",
    help="to match the paper, give every head its own keys and values.",
    wrong="self.w_k = nn.Linear(d_model, groups * d_k)",
    right="self.w_k = nn.Linear(d_model, h * d_k)",
)

heads_merge = Cause(
    "heads-merge",
    "fault",
    summary="The concatenation of the heads mixes positions with heads.",
    help="transpose the heads back beside the features before reshaping.",
    wrong="out = heads.reshape(B, L, h * d_v)  # heads is (B, h, L, d_v)",
    right="out = heads.transpose(1, 2).reshape(B, L, h * d_v)",
    defect=True,
)
heads_merge.deviation(
    "heads",
    "reshapes (B, h, L, d_v) straight to (B, L, h·d_v), which mixes positions with heads",
    merge=lambda heads: heads.reshape(len(heads), heads.shape[2], -1),
)

output_projection_missing = Cause(
    "output-projection-missing",
    "fault",
    summary="There is no W^O, in the attention or in the layer around it.",
    help="pass the concatenated heads through a linear map to d_model.",
    wrong="return heads.transpose(1, 2).reshape(B, L, h * d_v)",
    right="return self.w_o(heads.transpose(1, 2).reshape(B, L, h * d_v))",
)
output_projection_missing.deviation("heads", "returns the concatenated heads without W^O", output=lambda x, w, b: x)
