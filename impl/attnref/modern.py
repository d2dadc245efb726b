"""The parts that later Transformers put in place of the paper's, and two models made of them.

Shapes are those of model.py. There are h heads of queries, and g groups of keys and values.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnref.model import Cache, Embedding, Encoder, attention, causal_mask


def rotate(x: Tensor, positions: Tensor, base: int = 10000) -> Tensor:
    """Su et al. 2021: turn pair i of each head by position · base^(−2i/d_k). A score then depends on distance alone."""
    d_k = x.size(-1)
    frequencies = base ** (-torch.arange(0, d_k, 2, dtype=torch.float64) / d_k)
    angles = positions[:, None].cpu() * frequencies  # in float64, since half precision cannot count past 256
    cos, sin = angles.cos().to(x), angles.sin().to(x)  # (L, d_k/2)
    first, second = x[..., 0::2], x[..., 1::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1).flatten(-2)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Ainslie et al. 2023: each group of keys and values serves h/g neighbouring heads."""
    repeats = q.size(1) // k.size(1)
    return attention(q, k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1), mask)[0]


class RMSNorm(nn.Module):
    """Zhang and Sennrich 2019: LayerNorm without the mean and the bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + 1e-6)


class GatedFeedForward(nn.Module):
    """Shazeer 2020: (SiLU(xW_gate) ⊙ xW_up)W_down."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.w_gate = nn.Linear(d_model, d_ff, bias=False)
        self.w_up = nn.Linear(d_model, d_ff, bias=False)
        self.w_down = nn.Linear(d_ff, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_down(F.silu(self.w_gate(x)) * self.w_up(x))
        return out


class Experts(nn.Module):
    """Shazeer et al. 2017: each position gets the weighted sum of the two networks that a router chooses for it."""

    def __init__(self, d_model: int, d_ff: int, n_experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(d_model, n_experts, bias=False)
        self.experts = nn.ModuleList(GatedFeedForward(d_model, d_ff) for _ in range(n_experts))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)  # (B·L, d_model)
        scores, chosen = self.router(rows).topk(2, dim=-1)  # (B·L, 2)
        weights, out = scores.softmax(dim=-1), torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, rank = torch.where(chosen == number)
            out = out.index_add(0, row, weights[row, rank, None] * expert(rows[row]))
        return out.view_as(x)


class RotaryAttention(nn.Module):
    """Self-attention with grouped heads. Queries and keys are normalised (Henry et al. 2020), and then turned."""

    def __init__(self, d_model: int, n_heads: int, n_groups: int) -> None:
        super().__init__()
        self.d_k = d_model // n_heads
        self.w_q = nn.Linear(d_model, n_heads * self.d_k, bias=False)
        self.w_k = nn.Linear(d_model, n_groups * self.d_k, bias=False)
        self.w_v = nn.Linear(d_model, n_groups * self.d_k, bias=False)
        self.w_o = nn.Linear(n_heads * self.d_k, d_model, bias=False)
        self.q_norm, self.k_norm = RMSNorm(self.d_k), RMSNorm(self.d_k)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        q = rotate(self.q_norm(self.split(self.w_q(x))), positions)  # (B, h, L, d_k)
        k = rotate(self.k_norm(self.split(self.w_k(x))), positions)  # (B, g, L, d_k)
        v = self.split(self.w_v(x))
        if cache is not None:
            k, v = cache.extend(self, k, v)
        out: Tensor = self.w_o(grouped_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return out

    def split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.d_k)).transpose(1, 2)


class Block(nn.Module):
    """Each sub-layer gives x + Sublayer(RMSNorm(x))."""

    def __init__(self, d_model: int, n_heads: int, n_groups: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention, self.feed_forward = RotaryAttention(d_model, n_heads, n_groups), feed_forward
        self.norm_1, self.norm_2 = RMSNorm(d_model), RMSNorm(d_model)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        x = x + self.attention(self.norm_1(x), positions, mask, cache)
        out: Tensor = x + self.feed_forward(self.norm_2(x))
        return out


class LanguageModel(nn.Module):
    """A decoder alone: token ids in, logits out. Every second block has experts."""

    def __init__(
        self, vocab_size: int, d_model: int, n_heads: int, n_groups: int, n_layers: int, d_ff: int, n_experts: int = 4
    ) -> None:
        super().__init__()
        self.embedding = Embedding(vocab_size, d_model)
        networks = (
            Experts(d_model, d_ff, n_experts) if number % 2 else GatedFeedForward(d_model, d_ff)
            for number in range(n_layers)
        )
        self.blocks = nn.ModuleList(Block(d_model, n_heads, n_groups, network) for network in networks)
        self.norm = RMSNorm(d_model)

    def forward(self, tokens: Tensor, keep: Tensor, cache: Cache | None = None) -> Tensor:
        """`keep` is False at padding, on either side. With a cache, `tokens` are the new ones and `keep` covers all."""
        length, past = tokens.size(1), keep.size(1) - tokens.size(1)
        positions = torch.arange(past, past + length)  # padding in front changes no distance
        mask = causal_mask(length, past, tokens.device) & keep[:, None, None, :]  # (B, 1, L, past + L)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, positions, mask, cache)
        return F.linear(self.norm(x), self.embedding.weight)  # (B, L, vocab_size)

    @torch.no_grad()
    def generate(self, tokens: Tensor, keep: Tensor, count: int) -> Tensor:
        """Append the likeliest token, `count` times. Pad the prompts on the left."""
        cache, new = Cache(), tokens
        for _ in range(count):
            new = self(new, keep, cache)[:, -1:].argmax(dim=-1)  # (B, 1)
            tokens, keep = torch.cat([tokens, new], dim=1), F.pad(keep, (0, 1), value=True)
        return tokens


class ImageEncoder(nn.Module):
    """Dosovitskiy et al. 2020: the paper's encoder on an image's patches, each with a learned position."""

    def __init__(
        self, channels: int, side: int, patch: int, d_model: int, n_heads: int, n_layers: int, d_ff: int
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, d_model, patch, stride=patch)  # one linear map for each square
        self.positions = nn.Parameter(0.02 * torch.randn((side // patch) ** 2, d_model))
        self.dropout = nn.Dropout(0.1)
        self.encoder = Encoder(d_model, n_heads, n_layers, d_ff)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)  # (B, channels, side, side) → (B, L, d_model)
        out: Tensor = self.encoder(self.dropout(x + self.positions))
        return out
