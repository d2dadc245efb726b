"""One layer in which only some of each head's features turn, by a table made at import, with `flex_attention`."""

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

TURNED = 4
RATES = 1000.0 ** (-torch.arange(0, TURNED, 2) / TURNED)
ANGLES = torch.outer(torch.arange(256.0), RATES).repeat_interleave(2, dim=-1)


def spin(x):
    angles = ANGLES[: x.size(2)].to(x.device)
    moving, still = x[..., :TURNED], x[..., TURNED:]
    partners = torch.stack([-moving[..., 1::2], moving[..., ::2]], dim=-1).flatten(-2)
    return torch.cat([moving * angles.cos() + partners * angles.sin(), still], dim=-1)


def nearby(b, h, i, j):
    return (i >= j) & (i - j < 3)


class CausalLocalAttention(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads = n_heads
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        mask = create_block_mask(nearby, None, None, x.size(1), x.size(1), device=x.device)
        heads = flex_attention(spin(q), spin(k), v, block_mask=mask)
        return self.out(heads.transpose(1, 2).flatten(2))
