"""attnref's base model against torch.nn.Transformer and Hugging Face's Marian, as ratios: below 1, attnref wins.

Time is CPU time on one thread, the least of several rounds in which the models take turns. Memory is the peak of the
tensors that one call allocates, from torch's profiler; the weights, which are the same size, are not counted.
"""

import argparse
import math
import os
import time
from functools import partial
from itertools import accumulate

import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from transformers import MarianConfig, MarianMTModel

import attnref

VOCABULARY, D_MODEL, LONGEST = 1000, 512, 2048  # a small vocabulary, so that the shared output map hides no gap
TOKENS, SOURCE_LENGTH = 64, 14  # the reference stops at the source's length + 50
START, NEVER = 1, -1  # with an end token that never comes, every search makes all its steps


class Builtin(nn.Module):
    """torch.nn.Transformer between attnref's embedding and output map, doing the same work and no more."""

    def __init__(self):
        super().__init__()
        self.embedding = attnref.Embedding(VOCABULARY, D_MODEL)
        self.positions = attnref.PositionalEncoding(D_MODEL, LONGEST)
        self.core = nn.Transformer(D_MODEL, batch_first=True)
        self.core.encoder.norm = self.core.decoder.norm = None
        for layer in (*self.core.encoder.layers, *self.core.decoder.layers):  # only the dropout of §5.4
            layer.dropout = nn.Identity()
            for module in layer.children():
                if isinstance(module, nn.MultiheadAttention):
                    module.dropout = 0.0

    def encode(self, source):
        return self.core.encoder(self.positions(self.embedding(source)))

    def decode(self, target, memory):
        mask = self.core.generate_square_subsequent_mask(target.size(1))
        return self.core.decoder(self.positions(self.embedding(target)), memory, mask, tgt_is_causal=True)

    def forward(self, source, target):
        return F.linear(self.decode(target, self.encode(source)), self.embedding.weight)

    @torch.no_grad()
    def greedy(self, source):
        memory, tokens = self.encode(source), torch.full((len(source), 1), START)
        for _ in range(TOKENS):
            logits = F.linear(self.decode(tokens, memory)[:, -1], self.embedding.weight)
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], dim=1)
        return tokens[:, 1:]


def marian_greedy():
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    config = MarianConfig(
        vocab_size=VOCABULARY,
        d_model=D_MODEL,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=0,
        decoder_start_token_id=START,
        eos_token_id=None,
        forced_eos_token_id=None,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = MarianMTModel(config).eval()
    return lambda source: model.generate(source, max_new_tokens=TOKENS, do_sample=False, use_cache=True)[:, 1:]


def seconds(calls, budget):
    """The least time of each call, over as many rounds as fit in the budget."""
    best, deadline = [math.inf] * len(calls), time.process_time() + budget
    while time.process_time() < deadline:
        for i, call in enumerate(calls):
            start = time.process_time()
            call()
            best[i] = min(best[i], time.process_time() - start)
    return best


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def compare(work, ours, rivals, budget):
    calls = [ours, *rivals.values()]
    our_peak, *peaks = map(peak_bytes, calls)  # this also warms them up
    our_time, *times = seconds(calls, budget)
    for rival, their_time, their_peak in zip(rivals, times, peaks, strict=True):
        ratios = f"{our_time / their_time:>6.2f}{our_peak / their_peak:>8.2f}"
        print(f"{work:<30}{rival:<16}{ratios}{our_time * 1e3:>13.0f}{our_peak / 2**20:>14.1f}", flush=True)


def forward(model, ids):
    return partial(torch.no_grad()(model.eval()), ids, ids)


def training_step(model, ids):
    optimizer, _ = attnref.adam(model.train().parameters())
    for parameter in model.parameters():  # a first update, so that Adam's state is not counted as the step's memory
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    def step():
        attnref.sequence_loss(model, ids, F.pad(ids, (1, 0), value=START)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def decode(search, source):
    assert {len(row) for row in search(source)} == {TOKENS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="short lengths and few rounds")
    quick = parser.parse_args().quick
    budget = 1 if quick else 6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line at each start and stop
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ours, builtin = attnref.Transformer(VOCABULARY, max_seq_len=LONGEST), Builtin()

    print(f"{'work':<30}{'against':<16}{'time':>6}{'memory':>8}{'attnref, ms':>13}{'attnref, MiB':>14}")
    for name, work in ("forward", forward), ("training step", training_step):
        for batch, length in [(1, 16), (1, 128)] if quick else [(1, 16), (8, 16), (1, 128), (1, 512), (1, LONGEST)]:
            ids = torch.randint(3, VOCABULARY, (batch, length))
            compare(f"{name}, B={batch}, L={length}", work(ours, ids), {"nn.Transformer": work(builtin, ids)}, budget)

    source = torch.randint(3, VOCABULARY, (1, SOURCE_LENGTH))
    rivals = {"nn.Transformer": builtin.eval().greedy, "Marian, cached": marian_greedy()}
    compare(
        f"greedy, B=1, {TOKENS} tokens",
        partial(decode, partial(attnref.greedy, ours, start_id=START, end_id=NEVER), source),
        {name: partial(decode, search, source) for name, search in rivals.items()},
        3 * budget,
    )


if __name__ == "__main__":
    main()
