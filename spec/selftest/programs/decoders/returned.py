"""A decoder with learned positions, which returns its keys and values, and samples for prompts padded on the left."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, n_embd, n_head):
        super().__init__()
        self.n_head = n_head
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)

    def forward(self, x, attention_mask, layer_past=None):
        q, k, v = (t.unflatten(2, (self.n_head, -1)).transpose(1, 2) for t in self.c_attn(x).chunk(3, dim=2))
        if layer_past is not None:
            k = torch.cat([layer_past[0], k], dim=2)
            v = torch.cat([layer_past[1], v], dim=2)
        present = (k, v)
        scores = q @ k.transpose(2, 3) * q.size(-1) ** -0.5
        new, total = scores.shape[-2:]
        later = torch.ones(new, total, dtype=torch.bool, device=x.device).triu(total - new + 1)
        scores = scores.masked_fill(later | (attention_mask[:, None, None] == 0), torch.finfo(scores.dtype).min)
        return self.c_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)), present


class Block(nn.Module):
    def __init__(self, n_embd, n_head):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(n_embd), Attention(n_embd, n_head)
        self.ln_2 = nn.LayerNorm(n_embd)
        self.mlp = nn.Sequential(nn.Linear(n_embd, 4 * n_embd), nn.ReLU(), nn.Linear(4 * n_embd, n_embd))

    def forward(self, x, attention_mask, layer_past=None):
        attended, present = self.attn(self.ln_1(x), attention_mask, layer_past)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), present


class GPT(nn.Module):
    def __init__(self, vocab_size, n_embd, n_head, n_layer, block_size, dropout=0.1):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, n_embd), nn.Embedding(block_size, n_embd)
        self.drop = nn.Dropout(dropout)
        self.h = nn.ModuleList(Block(n_embd, n_head) for _ in range(n_layer))
        self.ln_f, self.lm_head = nn.LayerNorm(n_embd), nn.Linear(n_embd, vocab_size)

    def forward(self, input_ids, attention_mask, past_key_values=None):
        positions = (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, -input_ids.size(1) :]
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        presents = []
        for i, block in enumerate(self.h):
            x, present = block(x, attention_mask, past_key_values[i] if past_key_values else None)
            presents.append(present)
        return self.lm_head(self.ln_f(x)), presents

    @torch.inference_mode()
    def generate(self, input_ids, attention_mask, max_new_tokens=20, temperature=0.8, top_k=50):
        self.eval()
        past, fed = None, input_ids
        for _ in range(max_new_tokens):
            logits, past = self(fed, attention_mask, past)
            best, words = (logits[:, -1] / temperature).topk(top_k)
            fed = words.gather(1, torch.multinomial(best.softmax(-1), 1))
            input_ids = torch.cat([input_ids, fed], dim=1)
            attention_mask = torch.cat([attention_mask, attention_mask.new_ones(len(fed), 1)], dim=1)
        return input_ids
