"""Torch's own layers, batch-first; a DataLoader, epochs with validation, Eq. 3, a checkpoint, and greedy search."""

import math
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

PAD, BOS, EOS, VOCAB, WIDTH = 1, 2, 3, 21, 16
random.seed(0)
torch.manual_seed(0)


def example():
    words = random.choices(range(4, VOCAB), k=random.randint(3, 7))
    return torch.tensor([*words, EOS]), torch.tensor([BOS, *reversed(words), words[0], EOS])


def collate(pairs):
    return [nn.utils.rnn.pad_sequence(side, batch_first=True, padding_value=PAD) for side in zip(*pairs, strict=True)]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.places = nn.Embedding(64, WIDTH)
        self.core = nn.Transformer(WIDTH, 2, 1, 2, 24, batch_first=True)
        self.out = nn.Linear(WIDTH, VOCAB)

    def embed(self, ids):
        return self.words(ids) * math.sqrt(WIDTH) + self.places(torch.arange(ids.size(1)))

    def forward(self, src, tgt, future=None, src_pad=None):
        masks = {"tgt_mask": future, "src_key_padding_mask": src_pad, "memory_key_padding_mask": src_pad}
        hidden = self.core(self.embed(src), self.embed(tgt), **masks)
        return self.out(hidden)


def future_of(ids):
    return torch.ones(ids.size(1), ids.size(1)).triu(1).bool()


def loss_of(src, tgt):
    given, wanted = tgt[:, :-1], tgt[:, 1:]
    logits = model(src, given, future_of(given), src == PAD)
    return criterion(logits.reshape(-1, VOCAB), wanted.reshape(-1))


def translate(src):
    memory = model.core.encoder(model.embed(src))
    ids = torch.tensor([[BOS]])
    while ids.size(1) < 8 and ids[0, -1] != EOS:
        hidden = model.core.decoder(model.embed(ids), memory, tgt_mask=future_of(ids))
        token = model.out(hidden[:, -1]).argmax(-1)
        ids = torch.cat([ids, token[:, None]], dim=1)
    return ids


loader = DataLoader([example() for _ in range(240)], batch_size=24, collate_fn=collate)
model = Translator()
criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: WIDTH**-0.5 * min((n + 1) ** -0.5, (n + 1) / 8000))
for epoch in range(100_000):
    model.train()
    for src, tgt in loader:
        optimizer.zero_grad()
        loss_of(src, tgt).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        print(epoch, loss_of(src, tgt).item())
    torch.save(model.state_dict(), "model.pt")

model.load_state_dict(torch.load("model.pt"))
with torch.no_grad():
    print(translate(torch.tensor([[5, 6, 7, 8, EOS]])))
