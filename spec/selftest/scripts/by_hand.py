"""Time-first data; attention, loss and update written out; decoding into a buffer, by lists."""

import torch
from torch import nn

BLANK, START, STOP, VOCAB, WIDTH = 0, 1, 2, 19, 12
torch.manual_seed(0)


def sentences(count=10, longest=9):
    ids = torch.randint(3, VOCAB, (longest, count))
    ids[0] = START
    for column in range(count):
        end = longest - 1 - column % 5
        ids[end, column], ids[end + 1 :, column] = STOP, BLANK
    return ids


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(VOCAB, WIDTH), nn.Parameter(torch.randn(16, 1, WIDTH))
        self.q, self.k, self.v, self.o, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norm1, self.norm2, self.drop = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.1)

    def forward(self, ids, allowed):
        x = (self.table(ids) + self.places[: len(ids)]).transpose(0, 1)
        scores = self.q(x) @ self.k(x).mT / WIDTH**0.5
        scores = scores.masked_fill(allowed == 0, -torch.inf)
        x = self.norm1(x + self.drop(self.o(scores.softmax(-1) @ self.v(x))))
        x = self.norm2(x + self.drop(self.down(self.up(x).relu())))
        return (x @ self.table.weight.T).transpose(0, 1)


def allowed_for(ids):
    return torch.ones(len(ids), len(ids)).tril()


def loss_of(ids):
    log_p = model(ids[:-1], allowed_for(ids[:-1])).log_softmax(-1)
    gold = ids[1:]
    picked = log_p.gather(-1, gold[..., None])[..., 0]
    return -picked[gold != BLANK].mean()


def write():
    ids = torch.full((8, 1), BLANK)
    ids[0] = START
    for at in range(7):
        best = model(ids, allowed_for(ids)).argmax(-1).tolist()
        ids[at + 1, 0] = best[at][0]
    return ids


model = Model()
for _ in range(100_000):
    model.zero_grad()
    loss_of(sentences()).backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
model.eval()
print(write())
