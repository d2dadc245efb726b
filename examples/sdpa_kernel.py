"""PyTorch's fused attention as two kernels: attnspec check examples/sdpa_kernel.py --dtype bfloat16"""

from torch.nn import functional as F

import attnspec
from attnspec.porting import Support


def masked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def causal(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


general = attnspec.functions(kernel=masked)
decoder = attnspec.functions(kernel=causal, supports=Support(causal=True, masks=["none"], widths=[64, 128]))
