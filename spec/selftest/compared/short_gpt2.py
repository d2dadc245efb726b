"""GPT-2 in a few lines, with names and layouts of its own, and a loader for Hugging Face's weights."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads = n_heads
        self.first, self.second = (nn.LayerNorm(d_model, eps=1e-5) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(d_model, d_model) for _ in range(4))
        self.up, self.down = nn.Linear(d_model, 4 * d_model), nn.Linear(4 * d_model, d_model)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (f(h).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        hidden = self.up(self.second(x))
        hidden = F.gelu(hidden, approximate="tanh")
        return x + self.down(hidden)


class ShortGPT2(nn.Module):
    def __init__(self, vocab_size, d_model, n_heads, n_layers, max_len):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.blocks = nn.ModuleList(Block(d_model, n_heads) for _ in range(n_layers))
        self.last = nn.LayerNorm(d_model)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.last(x) @ self.words.weight.T


def port_of(original):
    """With a copy of the weights of a `GPT2LMHeadModel`, which keeps its matrices as (in, out)."""
    config, theirs = original.config, original.transformer
    with torch.device("meta"):
        model = ShortGPT2(config.vocab_size, config.n_embd, config.n_head, config.n_layer, config.n_positions)
    state = {"words.weight": theirs.wte.weight, "positions.weight": theirs.wpe.weight}
    state |= {"last.weight": theirs.ln_f.weight, "last.bias": theirs.ln_f.bias}
    for number, block in enumerate(theirs.h):
        parts = {"first": block.ln_1, "second": block.ln_2, "out": block.attn.c_proj}
        parts |= {"up": block.mlp.c_fc, "down": block.mlp.c_proj}
        pairs = {name: (part.weight, part.bias) for name, part in parts.items()}
        fused = block.attn.c_attn
        pairs |= dict(zip("qkv", zip(fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True), strict=True))
        for name, (weight, bias) in pairs.items():
            state |= {f"blocks.{number}.{name}.weight": weight.t(), f"blocks.{number}.{name}.bias": bias}
    copies = {name: weight.detach().clone(memory_format=torch.contiguous_format) for name, weight in state.items()}
    model.load_state_dict(copies, assign=True)
    return model
