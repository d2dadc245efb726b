"""The Transformer of Attention Is All You Need, in the paper's order and symbols.

Shapes: B samples, L positions (L_q queries and L_k keys, or S source and T target tokens), h heads.
The batch comes first. A mask is boolean, and True where a query may see a key.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnref.checks import check_inputs, check_mask, check_sizes, check_tokens

# §3.2: attention


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: nn.Dropout | None = None
) -> tuple[Tensor, Tensor]:
    """Eq. 1: softmax(QKᵀ/√d_k)V, and the weights as they were before dropout."""
    d_k = q.size(-1)
    scores = q @ k.transpose(-2, -1) / math.sqrt(d_k)  # (B, h, L_q, L_k)
    if mask is None:
        weights = scores.softmax(dim=-1)
    else:
        check_mask(mask, scores.shape)
        # The lowest number of this type stands for −∞, so a query that may see nothing gets zeros and not NaN.
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        weights = scores.softmax(dim=-1).masked_fill(~mask, 0)
    kept = weights if dropout is None else dropout(weights)
    return kept @ v, weights  # (B, h, L_q, d_v), (B, h, L_q, L_k)


def causal_mask(length: int, past: int = 0, device: torch.device | None = None) -> Tensor:
    """§3.2.3: a position sees up to and including itself. `past` earlier positions are keys only."""
    return torch.ones(length, past + length, dtype=torch.bool, device=device).tril(past)  # (L_q, L_k)


def padding_mask(tokens: Tensor, pad_id: int = 0) -> Tensor:
    """No head and no query sees a padding key."""
    return (tokens != pad_id)[:, None, None, :]  # (B, 1, 1, L_k)


class Cache:
    """The keys and values that each attention module has computed so far, for decoding a token at a time."""

    def __init__(self) -> None:
        self.length = 0  # target positions already decoded
        self.kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, owner: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if owner in self.kept:
            past_k, past_v = self.kept[owner]
            k, v = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)
        self.kept[owner] = k, v
        return k, v

    def reorder(self, rows: Tensor) -> None:
        """Sample i goes on from what was sample rows[i]."""
        self.kept = {owner: (k[rows], v[rows]) for owner, (k, v) in self.kept.items()}


class MultiHeadAttention(nn.Module):
    """§3.2.2: Concat(head_1 … head_h)W^O. `w_q` holds the h matrices W_i^Q side by side; so do `w_k` and `w_v`."""

    def __init__(
        self, d_model: int, n_heads: int, d_k: int | None = None, d_v: int | None = None, dropout: float = 0.1
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model, n_heads=n_heads, d_k=d_k, d_v=d_v)
        if None in (d_k, d_v) and d_model % n_heads:
            raise ValueError(f"d_model={d_model} is not a multiple of n_heads={n_heads}: give d_k and d_v")
        self.d_model, self.n_heads = d_model, n_heads
        self.d_k, self.d_v = d_k or d_model // n_heads, d_v or d_model // n_heads
        self.w_q = nn.Linear(d_model, n_heads * self.d_k)
        self.w_k = nn.Linear(d_model, n_heads * self.d_k)
        self.w_v = nn.Linear(d_model, n_heads * self.d_v)
        self.w_o = nn.Linear(n_heads * self.d_v, d_model)
        self.dropout = nn.Dropout(dropout)  # on the weights; the paper has none here, and nor do the layers below

    def forward(
        self,
        query: Tensor,  # (B, L_q, d_model)
        key: Tensor | None = None,  # (B, L_k, d_model); the query if left out
        value: Tensor | None = None,  # (B, L_k, d_model); the key if left out
        mask: Tensor | None = None,  # (L_q, L_k) or (B, h, L_q, L_k); any size may be 1
        *,
        causal: bool = False,  # hide later positions too
        need_weights: bool = True,  # if not, torch's fused kernel computes Eq. 1 without storing them
        cache: Cache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        key = query if key is None else key
        value = key if value is None else value
        check_inputs(query, key, value, self.d_model)

        q = self.split(self.w_q(query))  # (B, h, L_q, d_k)
        if cache is not None and self in cache.kept and not causal:
            k, v = cache.kept[self]  # cross-attention: the source is the same at every step
        else:
            k = self.split(self.w_k(key))  # (B, h, L_k, d_k)
            v = self.split(self.w_v(value))  # (B, h, L_k, d_v)
            if cache is not None:
                k, v = cache.extend(self, k, v)

        l_q, l_k = q.size(2), k.size(2)
        if mask is not None:
            check_mask(mask, (*q.shape[:3], l_k))
        # The fused kernel can be causal without a mask, but only when that is all it hides and no key is cached.
        is_causal = causal and not need_weights and mask is None and l_q == l_k
        if causal and not is_causal:
            earlier = causal_mask(l_q, l_k - l_q, q.device)
            mask = earlier if mask is None else mask & earlier

        weights = None
        if need_weights:
            heads, weights = attention(q, k, v, mask, self.dropout)  # (B, h, L_q, d_v)
        else:
            rate = self.dropout.p if self.training else 0.0
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=rate, is_causal=is_causal)
        return self.w_o(self.concat(heads)), weights  # (B, L_q, d_model)

    def split(self, x: Tensor) -> Tensor:
        """(B, L, h·d) → (B, h, L, d). Cut each position's vector first; only then move the heads forward."""
        return torch.unflatten(x, -1, (self.n_heads, -1)).transpose(1, 2)

    def concat(self, heads: Tensor) -> Tensor:
        """(B, h, L, d) → (B, L, h·d). Unlike `view`, `flatten` copies when the transpose makes it necessary."""
        return heads.transpose(1, 2).flatten(2)


# §3.3 to §3.5: feed-forward, embeddings and positions


class FeedForward(nn.Module):
    """Eq. 2: max(0, xW₁+b₁)W₂+b₂, at each position."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        check_sizes(d_model=d_model, d_ff=d_ff)
        self.w_1 = nn.Linear(d_model, d_ff)
        self.w_2 = nn.Linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_2(self.w_1(x).relu())  # (B, L, d_model) → (B, L, d_ff) → (B, L, d_model)
        return out


class Embedding(nn.Embedding):
    """§3.4: a token's row, times √d_model."""

    def __init__(self, vocab_size: int, d_model: int) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model)
        super().__init__(vocab_size, d_model)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)  # once scaled, about as large as the sinusoids

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * math.sqrt(self.embedding_dim)  # (B, L) → (B, L, d_model)


class PositionalEncoding(nn.Module):
    """§3.5: adds sin(pos/10000^(2i/d_model)) to column 2i and its cosine to column 2i+1. Then dropout, as in §5.4."""

    table: Tensor

    def __init__(self, d_model: int, max_seq_len: int = 512, dropout: float = 0.1) -> None:
        super().__init__()
        check_sizes(d_model=d_model, max_seq_len=max_seq_len)
        pos = torch.arange(max_seq_len, dtype=torch.float64)[:, None]
        column = torch.arange(d_model, dtype=torch.float64)
        angle = pos / 10000 ** (2 * (column // 2) / d_model)  # (max_seq_len, d_model)
        table = torch.where(column % 2 == 0, angle.sin(), angle.cos())
        # A buffer follows the model to its device and type, and is not trained.
        self.register_buffer("table", table.to(torch.get_default_dtype()), persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        end = start + x.size(1)
        if end > len(self.table):
            raise ValueError(f"the sequence has {end} positions, but max_seq_len={len(self.table)}")
        out: Tensor = self.dropout(x + self.table[start:end])  # (B, L, d_model) + (L, d_model)
        return out


# §3.1: layers and stacks. Every sub-layer gives LayerNorm(x + Dropout(Sublayer(x))).


class EncoderLayer(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_heads: int,
        d_ff: int,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(d_model, n_heads, d_k, d_v, dropout=0.0)
        self.feed_forward = FeedForward(d_model, d_ff)
        self.norm_1, self.norm_2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.norm_1(x + self.dropout(self.self_attention(x, mask=mask, need_weights=False)[0]))
        out: Tensor = self.norm_2(x + self.dropout(self.feed_forward(x)))
        return out  # (B, S, d_model)


class DecoderLayer(nn.Module):
    """Its self-attention is always causal; `mask` can only hide more. `memory` is the encoder stack's output."""

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        d_ff: int,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(d_model, n_heads, d_k, d_v, dropout=0.0)
        self.cross_attention = MultiHeadAttention(d_model, n_heads, d_k, d_v, dropout=0.0)
        self.feed_forward = FeedForward(d_model, d_ff)
        self.norm_1, self.norm_2, self.norm_3 = nn.LayerNorm(d_model), nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        x = self.norm_1(
            x + self.dropout(self.self_attention(x, mask=mask, causal=True, need_weights=False, cache=cache)[0])
        )
        x = self.norm_2(
            x + self.dropout(self.cross_attention(x, memory, mask=memory_mask, need_weights=False, cache=cache)[0])
        )
        out: Tensor = self.norm_3(x + self.dropout(self.feed_forward(x)))
        return out  # (B, T, d_model)


class Encoder(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_heads: int,
        n_layers: int,
        d_ff: int,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        check_sizes(n_layers=n_layers)
        self.layers = nn.ModuleList(EncoderLayer(d_model, n_heads, d_ff, d_k, d_v, dropout) for _ in range(n_layers))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask)
        return x


class Decoder(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_heads: int,
        n_layers: int,
        d_ff: int,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        check_sizes(n_layers=n_layers)
        self.layers = nn.ModuleList(DecoderLayer(d_model, n_heads, d_ff, d_k, d_v, dropout) for _ in range(n_layers))

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        for layer in self.layers:
            x = layer(x, memory, mask, memory_mask, cache)
        return x


class Transformer(nn.Module):
    """Figure 1: token ids in, logits out. The defaults are the base model of Table 3.

    Pad targets on the right, where the causal mask already hides the padding from every real token.
    """

    def __init__(
        self,
        vocab_size: int,
        d_model: int = 512,
        n_heads: int = 8,
        n_layers: int = 6,
        d_ff: int = 2048,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
        max_seq_len: int = 512,
        pad_id: int = 0,
    ) -> None:
        super().__init__()
        self.max_seq_len, self.pad_id = max_seq_len, pad_id
        self.embedding = Embedding(vocab_size, d_model)  # §3.4: one matrix for the source, the target and the logits
        self.positions = PositionalEncoding(d_model, max_seq_len, dropout)
        self.encoder = Encoder(d_model, n_heads, n_layers, d_ff, d_k, d_v, dropout)
        self.decoder = Decoder(d_model, n_heads, n_layers, d_ff, d_k, d_v, dropout)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """(B, S) and (B, T) ids → (B, T, vocab_size). Position i scores the token that follows target[:, i]."""
        return self.decode(target, *self.encode(source))

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        check_tokens("source", source)
        mask = padding_mask(source, self.pad_id)
        return self.encoder(self.positions(self.embedding(source)), mask), mask  # (B, S, d_model), (B, 1, 1, S)

    def decode(self, target: Tensor, memory: Tensor, memory_mask: Tensor, cache: Cache | None = None) -> Tensor:
        """With a cache, `target` holds only the tokens that it has not seen."""
        check_tokens("target", target)
        x = self.positions(self.embedding(target), start=0 if cache is None else cache.length)
        x = self.decoder(x, memory, memory_mask=memory_mask, cache=cache)
        if cache is not None:
            cache.length += target.size(1)
        return F.linear(x, self.embedding.weight)  # (B, T, vocab_size)
