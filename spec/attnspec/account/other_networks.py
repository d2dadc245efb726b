"""Run a module on inputs that no Transformer takes, such as images, to see what kind of network it is."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from math import prod
from types import FunctionType

from torch import nn

from attnspec.bind.search import Search
from attnspec.bind.signals import COMMON_SIDES
from attnspec.bind.slots import REQUIRED, is_named, parameters
from attnspec.bind.trials import BUDGET, Guess, OutOfBudget
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import Sizes
from attnspec.trace.source import syntax_of

_MOST_CALLS = 90  # for each way of building it


def run_as_another_network(search: Search) -> Pass | None:
    """The first run that raises nothing."""
    bench = search.bench
    bench.budget = BUDGET // 2
    with suppress(OutOfBudget):
        for guess in dict.fromkeys(_builds(search)):
            built = bench.attempt(replace(guess, body=("return module",))).run
            if not built or not isinstance(built.module, nn.Module):
                continue
            for arguments in islice(_argument_lists(built.module, guess.sizes), _MOST_CALLS):
                trial = bench.attempt(replace(guess, body=(f"return module({', '.join(arguments)})",)))
                if not trial.error:
                    return trial.run
    return None


def _builds(search: Search) -> Iterator[Guess]:
    """The likeliest; then with small kernels, with a stand-in for each part, and with a list for each size in turn."""
    passed = [slot for slot in search.slots if slot.text({})]
    small = {slot: "3" for slot in passed if re.search("kernel|patch|pool", slot.name)}
    small |= {slot: "1" for slot in passed if re.search("stride|dilation|groups|^padding$", slot.name)}
    parts = {slot: "torch.nn.Identity()" for slot in search.slots if slot.meaning in ("part", "unknown")}
    lists = [small | {slot: "[s.d_model, s.d_model]"} for slot in passed]
    return map(search.guess, ({}, small, small | parts, *lists))


def _argument_lists(module: nn.Module, sizes: Sizes) -> Iterator[list[str]]:
    """Its first parameter gets each input in turn. The other required ones get the same, or ids, or numbers."""
    further = [p.name for p in parameters(module.forward) if is_named(p) and p.default is REQUIRED][1:]
    fixed = {name: "lengths" for name in further if "len" in name.lower()}
    fixed |= dict.fromkeys(_called_variables(module), "lambda first, *_, **__: first")
    if further:
        yield from _decoder_steps(module, len(further), sizes)
    for first in _inputs(module, sizes):
        for rest in dict.fromkeys([first, "tokens", "tokens[:, 0]", "None", "1"] if further else [first]):
            yield [first, *(fixed.get(name, rest) for name in further)]


def _decoder_steps(module: nn.Module, further: int, sizes: Sizes) -> Iterator[list[str]]:
    """A recurrent decoder takes one token and its state, with an encoder's outputs before or after the state."""
    layer = next((layer for layer in module.modules() if isinstance(layer, nn.RNNBase)), None)
    if layer is None:
        return
    state = f"torch.zeros({layer.num_layers}, {sizes.B}, {layer.hidden_size})"
    states = [state, f"({state}, {state})" if isinstance(layer, nn.LSTM) else f"{state}[0]"]
    axes = f"{sizes.B}, {sizes.S}" if layer.batch_first else f"{sizes.S}, {sizes.B}"
    outputs = [f"torch.ones({axes}, {directions * layer.hidden_size})" for directions in (1, 2)]
    for token, held in product(["tokens[:, 0]", "tokens[:, :1]", "tokens[:, :1].T"], states):
        rest = [held for _ in range(further - 1)]
        yield from ([token, *rest, last] for last in (held, *outputs))
        yield from ([token, first, *rest] for first in outputs if rest)


def _called_variables(module: nn.Module) -> set[str]:
    forward = type(module).forward
    tree = syntax_of(forward) if isinstance(forward, FunctionType) else None
    calls = (node for node in ast.walk(tree or ast.Pass()) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}


def _inputs(module: nn.Module, sizes: Sizes) -> Iterator[str]:
    """Ids, if it has a table for them; then vectors in the shapes that its first layers take, and in common ones."""
    if any(isinstance(layer, nn.Embedding) for layer in module.modules()):
        yield from ("tokens", "tokens[:, 0]")
    suggested = [shape for layer in module.modules() for shape in _shapes_for(layer)][:8]
    width = sizes.d_model
    common = [(sizes.L, width), (width,), (width, 8, 8), (3, 32, 32), (sizes.h, sizes.L, sizes.d_k)]
    for shape in dict.fromkeys([*suggested, *common]):
        count = sizes.B * prod(shape)
        copies = count // (sizes.B * sizes.L * width) + 1
        yield f"x.flatten().repeat({copies})[:{count}].view{(sizes.B, *shape)}"


def _shapes_for(layer: nn.Module) -> list[tuple[int, ...]]:
    """Of one sample that this layer would take."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        axes = len(layer.kernel_size)
        sides = COMMON_SIDES if axes <= 2 else COMMON_SIDES[:1]
        return [(layer.in_channels, *[side] * axes) for side in sides]
    width = getattr(layer, "in_features", None) or getattr(layer, "input_size", None)
    return [(Sizes.L, width), (width,)] if type(width) is int else []
