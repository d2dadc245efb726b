"""What an adapter file says of torch code: how to build a component and how to call it. The rest is observed."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.observe.assembly import observe
from attnspec.observe.builders import observe_builder
from attnspec.observe.members import members
from attnspec.observe.observation import ComponentError, built
from attnspec.observe.specimen import CoverageRun, Override, Recipe, wanted_by
from attnspec.paper.cases import INPUTS, Sizes
from attnspec.result import Component, Options
from attnspec.subject import Offer, Subject
from attnspec.trace.lines import Lines

Call = Callable[..., Any]


@dataclass
class TorchComponent(Offer):
    """What `component` and `mask_builder` make of the function that they decorate."""

    recipe: Recipe
    assumed: str | None = None  # how it is built and called, if that was worked out and not given
    padding: int | None = None  # the padding id of a mask builder; None for anything else
    read_at: str | None = None  # where an attention applies what a mask builder makes
    trained: Callable[[], nn.Module] | None = None  # gives the model at its full size, with its own weights

    def lines(self) -> Lines:
        """Those that building and calling it runs."""
        try:
            return CoverageRun(built(self.recipe, self.recipe.sizes), self.recipe.call).lines
        except ComponentError:  # the check reports it
            return Lines()

    def subject(self, options: Options) -> Subject:
        if self.padding is not None:
            return observe_builder(self.recipe, self.padding, self.assumed, self.read_at)
        subject = observe(self.recipe, self.assumed, options)
        return _flagged(subject, self.recipe.flag) if self.recipe.flag else subject


def _flagged(subject: Subject, flag: str) -> Subject:
    """The component is listed for its run without the flag, and what stops this run is only noted."""
    notes = [f"With {flag}, {c.name} was not checked. {c.reason}" for c in subject.components if not c.checked]
    return Subject(parts=subject.parts, notes=notes, flagged=[(part, flag) for _, part in subject.parts])


@dataclass
class unchecked(Offer):
    """A component that is there and cannot be checked, which makes the run incomplete."""

    name: str
    reason: str

    def subject(self, options: Options) -> Subject:
        return Subject([Component(self.name, "unknown", False, self.reason)])


def copied(module: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, for `build` to return when an instance must stay as it is."""

    def fresh(tensor: Tensor) -> Tensor:
        data = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(data, tensor.requires_grad)
        return data.requires_grad_(tensor.is_leaf and tensor.requires_grad)

    return copied_with(fresh, module)


def copied_with(fresh: Callable[[Tensor], Tensor], module: nn.Module) -> nn.Module:
    """A copy that has `fresh(tensor)` in the place of each tensor."""
    copies: dict[int, Any] = {id(held): fresh(held) for *_, held in members(module) if isinstance(held, Tensor)}
    copy = deepcopy(module, copies)
    for owner in copy.modules():
        functions = {name: value for name, value in vars(owner).items() if isinstance(value, FunctionType)}
        vars(owner).update({name: _closed_over(copies, f) for name, f in functions.items() if f.__closure__})
    return copy


def _closed_over(copies: dict[int, Any], function: FunctionType) -> FunctionType:
    """`deepcopy` leaves a function as it is, and so `lambda x: self.mlp(x)` would still call the original."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError, KeyError):  # it is empty, or holds nothing that was copied
            cells[index] = CellType(copies[id(cell.cell_contents)])
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Vocabulary(int):
    """Stands for a vocabulary or a tokenizer that was not loaded. It is its own size, and a special token's id is 0."""

    def __len__(self) -> int:
        return int(self)

    def __getitem__(self, token: object) -> object:
        if isinstance(token, Tensor):  # a model that looks its words up itself is given ids for words
            return token
        return self if type(token) is int else 0  # an item of a list of vocabularies, or a special token's id

    def __iter__(self) -> Iterator[int]:
        return iter(range(self))

    def __call__(self, *args: object, **kwargs: object) -> "Vocabulary":
        """As `tokenizer.token_to_id("[PAD]")`, or as `tokenizer.get_vocab_size()`."""
        is_special_token = args and isinstance(args[0], str) and re.fullmatch(r"[<\[].*[>\]]", args[0])
        return Vocabulary(0) if is_special_token else self

    def __getattr__(self, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        return Vocabulary(0) if re.search(r"(?i)pad|^(bos|sos|eos|unk)", name) else self


def matrix(width: int, seed: int) -> Tensor:
    """Square weights, for a function that is handed its own."""
    drawn = np.random.default_rng(seed).normal(scale=width**-0.5, size=(width, width))
    return torch.tensor(drawn, dtype=torch.float32, requires_grad=True)


def component(
    build: Callable[[Sizes], Any],
    *,
    name: str | None = None,
    sizes: Sizes | None = None,
    settings: Callable[[Sizes], list[Override]] = lambda _: [],
    causal: bool = False,
    masks: bool = True,
    positions: bool = True,
    w_o: bool = True,
    certain: bool = False,
    partial: bool = False,
    trains: bool = True,
    longest: int | None = None,
    flag: str | None = None,
    trained: Callable[[], nn.Module] | None = None,
) -> Callable[[Call], TorchComponent]:
    """Decorate a function that takes what `build` returns, then the inputs that it names, and calls the model."""

    def offer(call: Call) -> TorchComponent:
        if unknown := [input_ for input_ in wanted_by(call) if input_ not in INPUTS]:
            raise TypeError(f"{call.__name__} asks for `{unknown[0]}`; the inputs are {', '.join(INPUTS)}")
        options = (settings, causal, masks, positions, w_o, certain, partial, trains, longest, flag)  # as in Recipe
        return TorchComponent(Recipe(name or call.__name__, build, call, sizes or Sizes(), *options), trained=trained)

    return offer


def mask_builder(
    build: Callable[[Sizes], Any], *, padding: int = 0, read_at: str | None = None, **more: Any
) -> Callable[[Call], TorchComponent]:
    """As `component`, for a function of `tokens` whose result is true where a query may see a key."""
    return lambda call: TorchComponent(component(build, **more)(call).recipe, padding=padding, read_at=read_at)
