"""attnref's schedule, loss, cache and searches."""

from collections.abc import Callable

import torch
from torch import Tensor

import attnref
import attnspec
from attnspec.loops.training import Translate, Update


def learner(vocab_size: int) -> tuple[Update, Translate]:
    model = attnref.Transformer(vocab_size, d_model=32, n_heads=4, n_layers=1, d_ff=64, dropout=0.0, max_seq_len=8)
    optimizer, schedule = attnref.adam(model.parameters(), d_model=32, warmup=200)

    def update(source: Tensor, target: Tensor) -> None:
        optimizer.zero_grad()
        attnref.sequence_loss(model, source, target).backward()
        optimizer.step()
        schedule.step()

    return update, lambda source: attnref.greedy(model, source)


training = attnspec.training(schedule=attnref.learning_rate, loss=attnref.sequence_loss, learner=learner)


class Scripted(attnref.Transformer):
    """Gives a toy model's answers. Its past lives only in the cache, so a search that forgets to reorder fails."""

    def __init__(self, toy: Callable[[Tensor], Tensor]) -> None:
        torch.nn.Module.__init__(self)
        self.toy, self.pad_id, self.max_seq_len = toy, 0, 512

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return source[..., None], attnref.padding_mask(source)

    def decode(self, target: Tensor, memory: Tensor, memory_mask: Tensor, cache: attnref.Cache | None = None) -> Tensor:
        assert cache is not None
        prefixes, _ = cache.extend(self, target[:, None], target[:, None])  # (B, 1, T)
        return self.toy(prefixes[:, 0])[:, None]


def greedy(toy: Callable[[Tensor], Tensor], source: Tensor) -> list[int]:
    return attnref.greedy(Scripted(toy), source)[0]


def beam_search(toy: Callable[[Tensor], Tensor], source: Tensor) -> list[int]:
    return attnref.beam_search(Scripted(toy), source)[0]


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    model = attnref.Transformer(vocab_size=11, d_model=12, n_heads=3, n_layers=2, d_ff=20, d_k=5, d_v=7).eval()


def cached(source: Tensor, tokens: Tensor, cache: attnref.Cache | None) -> tuple[Tensor, attnref.Cache]:
    cache = cache or attnref.Cache()
    return model.decode(tokens, *model.encode(source), cache), cache


decoding = attnspec.decoding(
    greedy=greedy, beam=beam_search, uncached=model, cached=cached, reorder=attnref.Cache.reorder, chunks=True
)
