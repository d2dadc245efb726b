"""Causes in which keys a query sees."""

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper import oracle
from attnspec.paper.oracle import Array

mask_inverted = Cause(
    "mask-inverted",
    "fault",
    summary="The mask builder and the attention disagree on what True means.",
    help="invert the mask in the builder or in the attention, so that the two agree.",
    wrong="mask = tokens != pad  # True is visible\nscores = scores.masked_fill(mask[:, None, None], -math.inf)\n",
    right="mask = tokens != pad  # True is visible\nscores = scores.masked_fill(~mask[:, None, None], -math.inf)\n",
    defect=True,
)
mask_inverted.deviation(
    "attention",
    "hides the keys where the mask is true, which are the ones to see",
    hide=lambda scores, mask: oracle.hide(scores, ~mask),
)
mask_inverted.deviation("causal", "marks the keys to hide, not the keys to see", causal=lambda n: ~oracle.causal(n))

mask_wrong_sample = Cause(
    "mask-wrong-sample",
    "fault",
    summary="A head gets another sample's mask.",
    help="spread the mask over the heads in the order in which batch and heads were joined.",
    wrong="mask = mask.repeat(h, 1, 1)  # scores are (B * h, L_q, L_k), sample by sample",
    right="mask = mask.repeat_interleave(h, dim=0)",
    defect=True,
)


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

mask_ignored = Cause(
    "mask-ignored",
    "fault",
    summary="The mask has no effect, as when the result of masked_fill is dropped.",
    help="apply the mask to the scores, and keep the result.",
    wrong="scores.masked_fill(~may_see, -math.inf)",
    right="scores = scores.masked_fill(~may_see, -math.inf)",
    defect=True,
)
mask_ignored.deviation("attention", "attends to the keys that the mask hides", hide=lambda scores, mask: scores)

causal_only_in_training = Cause(
    "causal-only-in-training",
    "hazard",
    summary="The causal mask is applied in training mode alone, so a whole target that is given in evaluation "
    "mode sees its future.",
    help="apply the mask in both modes, unless evaluation always gives one token at a time with a cache.",
    wrong="mask = causal if self.training else None",
    right="mask = causal",
)

causal_missing = Cause(
    "causal-missing",
    "fault",
    summary="A decoder sees the whole future.",
    help="pass a lower-triangular mask to the decoder's self-attention.",
    wrong="out = self.self_attention(x, x, x)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()\nout = self.self_attention(x, x, x, may_see)\n",
    defect=True,
)
causal_missing.deviation("causal", "lets every position see the whole future", causal=lambda n: np.ones((n, n), bool))

cross_attention_mask = Cause(
    "cross-attention-mask",
    "fault",
    summary="Cross-attention is causal, or gets the target's mask.",
    help="give cross-attention the source's padding mask and nothing else.",
    wrong="out = self.cross_attention(x, memory, memory, target_mask)",
    right="out = self.cross_attention(x, memory, memory, source_mask)",
)
cross_attention_mask.deviation(
    "cross_attention", "gives cross-attention the causal mask", cross_mask=lambda mask: oracle.causal(mask.shape[-2])
)
cross_attention_mask.deviation("cross_attention", "makes cross-attention causal as well", cross_mask=np.tril)

attention_window = Cause(
    "attention-window",
    "variant",
    summary="A position sees only its neighbours.",
    help="to match the paper, hide only padding and, in the decoder, the future.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).tril().triu(1 - window)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
)

encoder_masked = Cause(
    "encoder-masked",
    "fault",
    summary="The encoder's self-attention hides real positions, as a causal mask would.",
    help="give the encoder a padding mask only: each of its positions sees the whole source.",
    wrong="memory = encoder(source, mask=causal)",
    right="memory = encoder(source, mask=source != pad_id)",
)

causal_sees_future = Cause(
    "causal-sees-future",
    "fault",
    summary="The causal mask's diagonal is too high, so a position sees later ones.",
    help="lower the diagonal until position i sees exactly positions 0 to i.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).tril(diagonal=1)",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
    defect=True,
)
causal_sees_future.deviation("causal", "lets a position see the next one", causal=lambda n: np.tri(n, k=1, dtype=bool))

causal_hides_self = Cause(
    "causal-hides-self",
    "fault",
    summary="The causal mask's diagonal is too low, so a position cannot see itself.",
    help="raise the diagonal until position i sees exactly positions 0 to i.",
    wrong="hidden = torch.ones(L, L, dtype=torch.bool).triu()",
    right="hidden = torch.ones(L, L, dtype=torch.bool).triu(diagonal=1)",
    defect=True,
)
causal_hides_self.deviation("causal", "hides each position from itself", causal=lambda n: np.tri(n, k=-1, dtype=bool))

causal_flipped = Cause(
    "causal-flipped",
    "fault",
    summary="The causal mask is transposed: a position sees the future and not the past.",
    help="transpose the mask: rows are queries and columns are keys.",
    wrong="may_see = torch.ones(L, L, dtype=torch.bool).triu()",
    right="may_see = torch.ones(L, L, dtype=torch.bool).tril()",
    defect=True,
)
causal_flipped.deviation("causal", "shows a position the future and not the past", causal=lambda n: oracle.causal(n).T)

padding_leaks = Cause(
    "padding-leaks",
    "fault",
    summary="The model has a padding mask, yet padding moves the outputs at real positions.",
    help="hide padded keys in every attention that reads them.",
    wrong="out = self.cross_attention(x, memory, memory)",
    right="out = self.cross_attention(x, memory, memory, source_mask)",
    defect=True,
)
padding_leaks.deviation("cross_attention", "does not hide the memory's padding", cross_mask=np.ones_like)

no_padding_mask = Cause(
    "no-padding-mask",
    "hazard",
    summary="There is no padding mask, so a padded batch will give other outputs than its sentences alone.",
    help="hide padded keys before batching sequences of different lengths.",
    wrong="memory = self.encoder(x)",
    right="may_see = (tokens != pad)[:, None, None, :]  # (B, 1, 1, L_k)\nmemory = self.encoder(x, may_see)\n",
)

padding_on_queries = Cause(
    "padding-on-queries",
    "hazard",
    summary="The padding mask hides queries, not keys. Under a causal mask that is harmless, until padding is on "
    "the left.",
    help="put the padding mask on the key axis, the last one.",
    wrong="may_see = (tokens != pad)[:, None, :, None]  # (B, 1, L_q, 1)",
    right="may_see = (tokens != pad)[:, None, None, :]  # (B, 1, 1, L_k)",
)
