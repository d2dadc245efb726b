"""Show, by running it, that a module is no part of a Transformer."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from types import FunctionType

from torch import nn

from attnspec.account.candidates import is_named_for_a_transformer
from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.search import Search
from attnspec.bind.slots import REQUIRED, is_named, parameters
from attnspec.bind.trials import BUDGET, Exhausted, Guess, Trial
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import Sizes
from attnspec.trace.graph import is_product
from attnspec.trace.source import syntax_of

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
_SIDES = (32, 28, 64, 224)  # of an image
_MOST_TRIES = 60


def is_recurrent(run: Pass) -> bool:
    return any(node.op in _RECURRENT for node in run.graph.live)


def has_heads(run: Pass) -> bool:
    """Whether some softmax weighs the keys for several queries at once, as that of a recurrent decoder does not."""
    softmaxes = (node for node in run.graph.live if node.op == "softmax" and len(node.shape) > 2)
    weighing = [node for node in softmaxes if any(is_product(n) and n.follows(node) for n in run.graph.live)]
    is_torchs = any(isinstance(call.module, nn.MultiheadAttention) for call in run.tape.stack.calls)
    return is_torchs or any(len(node.shape) > 3 for node in weighing)


def doubt(run: Pass, definition: Definition) -> str | None:
    """Why this run does not show the module to be another kind of network. None if it does."""
    if run.tape.exits:
        return f"it leaves torch at {run.tape.exits[0].cited}, and what it does there cannot be watched"
    if is_recurrent(run):
        return "it joins a recurrent layer to multi-head attention, which no rule covers" if has_heads(run) else None
    live = run.graph.live
    if any(is_product(node) and any(n.op == "softmax" and n.follows(node) for n in live) for node in live):
        return "its attention could not be read"
    if kernel := next((node for node in live if len(node.live_parents) > 2 and not node.is_torchs), None):
        return f"it calls `{kernel.op}` at {kernel.place.cited}, whose inside cannot be watched"
    if not run.results or (is_named_for_a_transformer(definition) and _is_unfinished(run)):
        return "no part of a Transformer was seen in it"
    return None


def _is_unfinished(run: Pass) -> bool:
    """Whether it does nothing to its input, or leaves some of its matrices unused."""
    matrices = [p for p in run.module.parameters() if p.dim() > 1] if isinstance(run.module, nn.Module) else []
    works = any(node.call.caller and node.op not in ("dropout", "clone") for node in run.graph.live)
    return not works or not all(map(run.tape.known, matrices))


def other_run(search: Search) -> Trial | None:
    """A run on inputs that no Transformer takes, such as images, in the shapes that its first layer suggests."""
    search.bench.left = BUDGET // 2
    with suppress(Exhausted):
        for guess in _builds(search):
            built = search.bench.attempt(replace(guess, body=("return module",))).run
            for body in list(_calls(built.module, guess.sizes))[:_MOST_TRIES] if built else ():
                if not (trial := search.bench.attempt(replace(guess, body=(body,)))).error and trial.run:
                    return trial
    return None


def _builds(search: Search) -> Iterator[Guess]:
    """The likeliest; then with a stand-in for each part that it takes, and with the small sizes that a layer takes."""
    yield search.guess({})
    small = {slot: text for slot in search.slots if (text := _small_value(slot.name)) and slot.text({})}
    parts = {slot: "torch.nn.Identity()" for slot in search.slots if slot.role in ("part", "unknown")}
    yield from (search.guess(choice) for choice in (small, small | parts) if choice)


def _small_value(name: str) -> str | None:
    if re.search("kernel|patch|pool", name):
        return "3"
    return "1" if re.search("stride|dilation|groups|^padding$", name) else None


def _calls(module: object, sizes: Sizes) -> Iterator[str]:
    """Its first parameter gets each input in turn. The other required ones get the same, or ids, or numbers."""
    required = [p.name for p in parameters(getattr(module, "forward", None)) if is_named(p) and p.default is REQUIRED]
    for first in _inputs(module, sizes):
        for rest in dict.fromkeys([first, "tokens", "tokens[:, 0]", "None", "1"] if len(required) > 1 else [first]):
            others = (_other_argument(module, name, rest) for name in required[1:])
            yield f"return module({', '.join([first, *others])})"


def _other_argument(module: object, name: str, otherwise: str) -> str:
    if name in _called_names(module):
        return "lambda first, *_, **__: first"
    return "lengths" if re.search("len", names.words(name)) else otherwise


def _called_names(module: object) -> set[str]:
    forward = getattr(type(module), "forward", None)
    tree = syntax_of(forward) if isinstance(forward, FunctionType) else None
    calls = (node for node in ast.walk(tree or ast.Pass()) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}


def _inputs(module: object, sizes: Sizes) -> Iterator[str]:
    layers = list(module.modules()) if isinstance(module, nn.Module) else []
    yield from ("tokens", "tokens[:, 0]") if any(isinstance(layer, nn.Embedding) for layer in layers) else ()
    shapes = [shape for layer in layers for shape in _shapes_for(layer)][:8]
    plain = [
        (sizes.L, sizes.d_model),
        (sizes.d_model,),
        (sizes.d_model, 8, 8),
        (3, 32, 32),
        (sizes.h, sizes.L, sizes.d_k),
    ]
    for shape in dict.fromkeys([*shapes, *plain]):
        whole = (sizes.B, *shape)
        copies = prod(whole) // (sizes.B * sizes.L * sizes.d_model) + 1
        yield f"x.flatten().repeat({copies})[:{prod(whole)}].view{whole}"


def _shapes_for(layer: nn.Module) -> list[tuple[int, ...]]:
    """Of one sample that this layer would take."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        axes = len(layer.kernel_size)
        return [(layer.in_channels, *[side] * axes) for side in _SIDES[: 1 if axes > 2 else None]]
    width = getattr(layer, "in_features", None) or getattr(layer, "input_size", None)
    return [(Sizes.L, width), (width,)] if type(width) is int else []
