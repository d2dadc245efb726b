"""Hold a watched model to the clauses of `check`: a copy of it, called as training called it, on a few tokens."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.adapter import copied
from attnspec.errors import describe
from attnspec.observe.assembly import observe
from attnspec.observe.observation import ComponentError, built
from attnspec.observe.specimen import MOST_PARAMETERS, Pass, Recipe, UnrecordedCall
from attnspec.paper.cases import Sizes
from attnspec.result import Options
from attnspec.subject import Subject
from attnspec.trace.errors import Unreadable
from attnspec.watch.batches import Trained
from attnspec.watch.census import Census
from attnspec.watch.masks import has_two_values
from attnspec.watch.places import ModelCall
from attnspec.watch.replay import grid_of
from attnspec.watch.sight import Sequence
from attnspec.watch.values import ancestors

_LARGE = 10_000_000  # parameters. Of a model with more, only the first two layers of each stack are copied.
_MOST_CALLS = 32
Inputs = dict[str, Tensor]  # "tokens", and perhaps "source" and "causal"
Form = Callable[[Inputs], object]  # makes one argument


def observe_model(trained: Trained) -> Subject:
    """The real run has shown its padding and that it runs, so no other size and no padding is tried.

    Raises Unreadable if the call cannot be repeated on other tokens.
    """
    call = trained.call
    if call is None or trained.target is None:
        raise Unreadable("no `forward` was seen to take its tokens")
    name = type(call.module).__name__
    recipe, is_sliced = _recipe(trained, call)
    shapes = ", ".join(f"{key}={_shown(value)}" for key, value in call.by_name().items() if value is not None)
    subject = observe(recipe, f"called as at {call.place.cited}: {shapes}", Options())
    subject.parts = [(kind, part) for kind, part in subject.parts if kind != "resizable"]
    if is_sliced:
        subject.notes.append(f"Of each stack of {name}, the first two layers were held to the paper's formulas.")
    return subject


def holder_of(trained: Trained, census: Census) -> nn.Module | None:
    """The smallest module that has all the weights of the pass, if it is small enough to be copied whole."""
    used = {id(value.held) for value in ancestors([trained.hidden]) if value.op == "weight"}
    holders = [
        module
        for module in census.of(nn.Module)
        if "_parameters" in vars(module) and used <= set(map(id, module.parameters()))
    ]
    holder = min(holders, key=lambda module: len(list(module.modules())), default=None)
    return holder if holder is not None and _size(holder) <= 10 * _LARGE else None


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _shown(value: object) -> str:
    return "×".join(map(str, value.shape)) if isinstance(value, Tensor) and value.dim() else repr(value)[:20]


def _recipe(trained: Trained, call: ModelCall) -> tuple[Recipe, bool]:
    """Where two of the true sizes are equal an axis may stand for either, and running it decides."""
    held = {id(weight) for weight in call.module.parameters()}
    if any(value.op == "weight" and id(value.held) not in held for value in ancestors(trained.attentions)):
        raise Unreadable("no one `forward` runs all of its attentions")
    sizes, forms = _sizes(trained), _forms(trained, call)
    is_large = _size(call.module) > _LARGE
    error: Exception | None = None
    for is_sliced in (True, False) if is_large else (False,):
        recipe = Recipe(type(call.module).__name__, lambda _, cut=is_sliced: _copy(call.module, cut), print, sizes)  # type: ignore[misc]
        try:
            specimen = built(recipe, sizes)
        except ComponentError as stopped:
            raise Unreadable(f"it cannot be copied ({stopped})") from stopped
        for chosen in islice(product(*forms.values()), _MOST_CALLS):
            function = _function(dict(zip(forms, chosen, strict=True)), has_source=trained.source is not None)
            if (error := UnrecordedCall(specimen, function).error) is None:
                _require_own_weights(specimen.record(function, "open", {}), held)
                return replace(recipe, call=function, causal=trained.predicts_next and _is_causal(trained)), is_sliced
    raise Unreadable(f"on a few tokens it raises {describe(error or Exception())}")


def _require_own_weights(run: Pass, originals: set[int]) -> None:
    if any(id(node.tensor) in originals for node in run.tape.nodes):
        raise Unreadable("a copy of it still computes with the original's weights")


def _is_causal(trained: Trained) -> bool:
    """From its first position on, which a model that reads a prompt in both directions is not."""
    return trained.source is not None or trained.scores_every_token


def _sizes(trained: Trained) -> Sizes:
    """Small ones that are none of the model's own widths or counts."""
    assert trained.target
    true = {*trained.target.ids.shape, *(trained.source.ids.shape if trained.source else ())}
    taken = {size for value in trained.values if value.is_live for size in value.shape} - true
    batch = next((size for size in (3, 2) if size not in taken), 3)
    length = next((size for size in (5, 6, 4) if size not in taken), 5)
    return Sizes(B=batch, L=length, S=next((size for size in (7, 9, 11) if size not in taken), 7))


def _copy(module: nn.Module, is_sliced: bool) -> nn.Module:
    with _two_layers(module if is_sliced else nn.Module()):
        if _size(module) > MOST_PARAMETERS:
            raise MemoryError(f"it has over {MOST_PARAMETERS // 10**6} million parameters")
        return copied(module)


@contextmanager
def _two_layers(module: nn.Module) -> Iterator[None]:
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential) and len(each) > 2]
    stacks = {each: each._modules for each in lists if len(set(map(type, each))) == 1 and _is_a_layer(each[0])}
    try:
        for stack, layers in stacks.items():
            stack._modules = dict(islice(layers.items(), 2))
        yield
    finally:
        for stack, layers in stacks.items():
            stack._modules = layers


def _is_a_layer(module: nn.Module) -> bool:
    """A head or an expert has fewer matrices."""
    return sum(weight.dim() > 1 for weight in module.parameters()) > 3


def _function(forms: dict[str, Form], has_source: bool) -> Callable[..., Any]:
    """An adapter's function, which asks for just the inputs that the arguments are made from."""

    def call(module: nn.Module, **inputs: Tensor) -> Any:
        return module(**{name: form(inputs) for name, form in forms.items()})

    names = ["module", "tokens", "source"] if has_source else ["module", "tokens"]
    if any(isinstance(form, _Mask) and form.hidden is not None for form in forms.values()):
        names.append("causal")
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


def _forms(trained: Trained, call: ModelCall) -> dict[str, list[Form]]:
    """For each argument, the ways to make it at other sizes."""
    parameters = inspect.signature(call.module.forward).parameters
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters.values()):
        raise Unreadable("its `forward` takes *args")
    waiting = {name: each for name, each in (("source", trained.source), ("tokens", trained.target)) if each}
    forms: dict[str, list[Form]] = {}
    for name, value in call.by_name().items():
        is_optional = name not in parameters or parameters[name].default is not inspect.Parameter.empty
        if not isinstance(value, Tensor) or not value.dim():
            forms[name] = [_Same(value.detach().cpu() if isinstance(value, Tensor) else value)]
        elif tokens := _as_tokens(value, waiting):
            forms[name] = [tokens]
            del waiting[tokens.input]
        elif has_two_values(value):
            forms[name] = _as_masks(value.detach().cpu(), trained)
        elif value.is_floating_point() or not (is_optional or _as_labels(value, trained)):
            raise Unreadable(f"its argument `{name}` is neither its tokens, their labels nor a mask")
        elif not is_optional:
            forms[name] = _as_labels(value, trained)
    if waiting:
        raise Unreadable("its tokens are not among the arguments of `forward`")
    return forms


@dataclass
class _Same:
    value: object

    def __call__(self, _: Inputs) -> object:
        return self.value


@dataclass
class _Tokens:
    input: str
    is_time_first: bool

    def __call__(self, inputs: Inputs) -> Tensor:
        return inputs[self.input].T.contiguous() if self.is_time_first else inputs[self.input]


def _as_tokens(value: Tensor, sequences: dict[str, Sequence]) -> _Tokens | None:
    ids = value.cpu().numpy() if not value.is_floating_point() else np.zeros(0)
    for name, sequence in sequences.items():
        grid = grid_of(sequence.lookup)
        for time, laid_out in ((sequence.time, grid), (1 - sequence.time, grid.T)):
            if np.array_equal(ids, laid_out):
                return _Tokens(name, time == 0)
    return None


def _as_labels(value: Tensor, trained: Trained) -> list[Form]:
    assert trained.target
    shape = trained.target.ids.shape
    return [_Tokens("tokens", flips) for flips, its in ((False, shape), (True, shape[::-1])) if value.shape == its]


@dataclass
class _Mask:
    """It hides the future if the true one has a triangle, and no padding."""

    axes: tuple[str | int, ...]
    seen: Tensor
    hidden: Tensor | None

    def __call__(self, inputs: Inputs) -> Tensor:
        tokens = inputs["tokens"]
        sizes = {"B": tokens.size(0), "L": tokens.size(1), "S": inputs.get("source", tokens).size(1)}
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.axes]
        mask = self.seen if self.hidden is None else torch.where(inputs["causal"], self.seen, self.hidden)
        return mask.expand(shape).clone()


def _as_masks(mask: Tensor, trained: Trained) -> list[Form]:
    assert trained.target
    batch, length = trained.target.ids.shape
    true = {"B": batch, "L": length} | ({"S": trained.source.ids.shape[1]} if trained.source else {})
    options: list[list[str | int]] = [[axis for axis in true if true[axis] == size] or [size] for size in mask.shape]
    options = [
        [1, *each] if size == 1 and each != [1] else each for size, each in zip(mask.shape, options, strict=True)
    ]
    # The sample with the least padding shows the value that means "seen", on its diagonal or in its middle.
    rows = mask.reshape(-1, *mask.shape[-2:]) if mask.dim() > 1 else mask[None, None]
    if mask.shape[-2:] == (length, length) and length > 2:
        grid = max(rows, key=lambda each: int((each.diagonal() == each[0, 0]).sum()))
        if grid[0, -1] != grid[1, 0] and not (grid == grid[0]).all():
            return [_Mask((*axes, "L", "L"), grid[1, 0], grid[0, -1]) for axes in product(*options[:-2])]
    lines = mask.reshape(-1, mask.shape[-1])
    seen = min(lines, key=lambda line: len(line.unique()))[0]
    return [_Mask(axes, seen, None) for axes in product(*options)]
