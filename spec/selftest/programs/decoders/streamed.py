"""A rotary decoder with one dict for all layers, which scores only the last position. A generator decodes with it."""

import torch
import torch.nn.functional as F
from torch import nn


def turn(x, angles):
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


class Layer(nn.Module):
    def __init__(self, hidden_size, num_heads, index):
        super().__init__()
        self.num_heads, self.index = num_heads, index
        self.qkv, self.out = nn.Linear(hidden_size, 3 * hidden_size), nn.Linear(hidden_size, hidden_size)
        self.up, self.down = nn.Linear(hidden_size, 2 * hidden_size), nn.Linear(2 * hidden_size, hidden_size)
        self.norm1, self.norm2 = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)

    def forward(self, h, angles, mask, cache):
        q, k, v = self.qkv(self.norm1(h)).chunk(3, -1)
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
        q, k = turn(q, angles), turn(k, angles)
        if cache is not None:
            if self.index in cache:
                k, v = (torch.cat(pair, 2) for pair in zip(cache[self.index], (k, v), strict=True))
            cache[self.index] = k, v
        h = h + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return h + self.down(self.up(self.norm2(h)).relu())


class CausalLM(nn.Module):
    def __init__(self, vocab_size, hidden_size, num_heads, num_layers, dropout=0.1):
        super().__init__()
        self.embed, self.dropout = nn.Embedding(vocab_size, hidden_size), nn.Dropout(dropout)
        self.layers = nn.ModuleList(Layer(hidden_size, num_heads, i) for i in range(num_layers))
        self.lm_head, half = nn.Linear(hidden_size, vocab_size), hidden_size // num_heads // 2
        self.register_buffer("rates", 10000 ** -(torch.arange(half) / half))

    def forward(self, input_ids, attention_mask, position_ids, cache=None):
        new, total = input_ids.size(1), attention_mask.size(1)
        earlier = torch.ones(new, total, dtype=torch.bool, device=input_ids.device).tril(total - new)
        h, angles = self.dropout(self.embed(input_ids)), position_ids[:, None, :, None] * self.rates
        for layer in self.layers:
            h = layer(h, angles, earlier & attention_mask[:, None, None].bool(), cache)
        return self.lm_head(h[:, [-1]]), h


@torch.no_grad()
def generate(model, input_ids, attention_mask, max_new_tokens=32, top_p=0.9):
    model.eval()
    cache, position_ids = {}, (attention_mask.long().cumsum(-1) - 1).clamp(min=0)
    for _ in range(max_new_tokens):
        logits, _ = model(input_ids, attention_mask, position_ids, cache)
        chances, words = logits[:, -1].softmax(-1).sort(descending=True)
        chances[chances.cumsum(-1) - chances > top_p] = 0
        input_ids = words.gather(-1, torch.multinomial(chances, 1))
        yield input_ids
        position_ids = position_ids[:, -1:] + 1
        attention_mask = F.pad(attention_mask, (0, 1), value=1)
