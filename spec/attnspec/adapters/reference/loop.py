"""attnref's own training and decoding, watched as `attnspec run` watches a script."""

import torch

import attnref
from attnspec.watch.offer import Watched

SOURCE = torch.tensor([[3, 4, 5, 6, 7, 2], [8, 9, 3, 2, 0, 0], [5, 7, 2, 0, 0, 0], [9, 4, 6, 8, 2, 0]])
TARGET = torch.tensor(
    [[1, 7, 6, 5, 4, 3, 8, 2], [1, 3, 9, 8, 2, 0, 0, 0], [1, 7, 5, 2, 0, 0, 0, 0], [1, 8, 6, 4, 9, 2, 0, 0]]
)


@Watched
def train_and_decode() -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = attnref.Transformer(vocab_size=13, d_model=16, n_heads=2, n_layers=2, d_ff=24, max_seq_len=8)
        optimizer, schedule = attnref.adam(model.parameters(), d_model=16)
        for _ in range(3):
            optimizer.zero_grad()
            attnref.sequence_loss(model, SOURCE, TARGET).backward()
            optimizer.step()
            schedule.step()
    attnref.greedy(model, SOURCE[:1])
    model.eval()
    tokens = TARGET[:1, :1]
    for _ in range(5):  # greedy search keeps a cache, so this shows the model without one
        tokens = torch.cat([tokens, model(SOURCE[:1], tokens)[:, -1:].argmax(-1)], dim=1)
