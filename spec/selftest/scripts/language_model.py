"""A GPT with its loss inside forward; accumulation, clipping and a scaler; sampling, with a cache and with a crop."""

import torch
from torch import nn
from torch.nn import functional as F

VOCAB, WIDTH, CONTEXT = 29, 16, 9
torch.manual_seed(0)
text = torch.randint(VOCAB, (500,))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH), nn.Dropout(0.1))

    def forward(self, x, cache):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv(self.norm1(x)).chunk(3, -1))
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        rate = 0.1 if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=q.size(2) > 1)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, labels=None, cache=None, past=0):
        x = self.words(ids) + self.places(torch.arange(past, past + ids.size(1)))
        for block in self.blocks:
            x = block(x, cache)
        logits = self.head(self.norm(x))
        if labels is None:
            return logits
        return F.cross_entropy(logits.transpose(1, 2), labels)


def batch():
    windows = torch.stack([text[at : at + CONTEXT + 2] for at in torch.randint(400, (4,))])
    return windows[:, :CONTEXT], windows[:, 1 : CONTEXT + 1]


def sample(ids):
    for _ in range(12):
        logits = model(ids[:, -CONTEXT:])[:, -1] / 0.8
        logits[logits < logits.topk(20).values[:, -1:]] = -torch.inf
        ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
    return ids


def continue_cached(ids):
    cache, new = {}, ids
    for _ in range(4):
        new = model(new, cache=cache, past=ids.size(1) - new.size(1))[:, -1:].argmax(-1)
        ids = torch.cat([ids, new], 1)
    return ids


model = GPT()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
step = 0
while step < 100_000:
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=False):
            loss = model(*batch()) / 2
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    step += 1

model.eval()
with torch.inference_mode():
    print(sample(text[None, :2]), continue_cached(text[None, :3]))
