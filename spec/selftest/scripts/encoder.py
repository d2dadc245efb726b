"""An encoder that fills in masked tokens, with a schedule that is stepped by epochs."""

import torch
from torch import nn
from torch.nn import functional as F

MASK, VOCAB, WIDTH = 0, 23, 16
torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Parameter(torch.randn(12, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.layer(self.words(ids) + self.places[: ids.size(1)]))


def loss_of(ids):
    hidden = torch.rand(ids.shape) < 0.3
    return F.cross_entropy(model(ids.masked_fill(hidden, MASK))[hidden], ids[hidden])


model = Encoder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
for _ in range(10):
    for ids in torch.randint(1, VOCAB, (50, 8, 11)):
        loss_of(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
