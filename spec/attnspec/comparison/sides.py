"""One of the two components, built."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from torch import Tensor, nn

from attnspec.comparison.entries import Entry
from attnspec.comparison.lending import borrowed, precision_of, unwritten
from attnspec.comparison.roles import Roles
from attnspec.observe.members import members
from attnspec.observe.observation import ComponentError, Observation, built
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import MOST_PARAMETERS, Pass, wanted_by
from attnspec.paper.cases import Sizes
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Attention
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Tape

_PAST_A_WINDOW = 11


class Side:
    """Raises observation.ComponentError if it cannot be built."""

    def __init__(self, letter: str, entry: Entry, sizes: Sizes) -> None:
        self.letter, self.entry, self.sizes = letter, entry, sizes
        self.name, self.call = entry.recipe.name, entry.recipe.call
        self.precision, self._originals = "float32", []
        recipe = entry.recipe_at(sizes)
        if entry.trained:
            try:
                self._originals = [entry.trained()]
            except Exception as error:  # a library reads the user's files
                raise ComponentError(error) from error
            self.precision, twin = precision_of(self._originals[0]), borrowed(self._originals[0])
            recipe = replace(recipe, build=lambda _: twin)
        self.specimen = built(recipe, sizes)
        self.module = self.specimen.module

    @property
    def is_trained(self) -> bool:
        return self.entry.trained is not None

    @property
    def told(self) -> set[str]:
        """The inputs that its call takes."""
        return set(wanted_by(self.call))

    @cached_property
    def first(self) -> Pass:
        """Its run on the usual inputs, with nothing hidden."""
        with unwritten(self._originals):
            return self.specimen.record(self.call, "open", {})

    def record(self, inputs: dict[str, Array], sizes: Sizes) -> Pass:
        self.specimen.train(False)
        with unwritten(self._originals):
            return Pass(self.specimen.resized(sizes), self.call, inputs, seed=0)

    @cached_property
    def padding(self) -> dict[str, int]:
        return self.first.padding()

    @cached_property
    def is_causal(self) -> bool:
        """Whether it hides the future without being told to."""
        try:
            grids = [Scores(site).sees for site in self.first.sites]
        except Unreadable:
            return False
        return any(grid.shape[-1] == grid.shape[-2] > 1 and not grid[..., 0, 1:].any() for grid in grids)

    @cached_property
    def attentions(self) -> list[Attention]:
        """As a check measures them. Raises Unreadable."""
        if self.count > MOST_PARAMETERS:
            return []
        for sizes in (replace(self.sizes, L=_PAST_A_WINDOW, S=_PAST_A_WINDOW + 2), self.sizes):
            with suppress(ComponentError), unwritten(self._originals):
                return Observation(self.specimen.recipe, sizes).attentions
        return []

    @cached_property
    def has_experts(self) -> bool:
        return bool(self.first.graph.choices)

    @cached_property
    def is_grouped(self) -> bool:
        """Whether some query heads share their keys."""
        try:
            heads = [] if self.first.error else self.first_roles.features.heads.values()
        except Unreadable:
            return False
        return len({tuple(head.keys) for head in heads}) < len({tuple(head.queries) for head in heads})

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors(self.module))

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """By name, registered or not. One that is shared has several.

        In code, what is not trained is a weight only if it is drawn at random. A table that it computes is none.
        """
        if self.is_trained:
            return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)}
        drawn = self._drawn_at_random([name for name, tensor in self.tensors.items() if not _is_learned(tensor)])
        return {name: tensor for name, tensor in self.tensors.items() if _is_learned(tensor) or name in drawn}

    def _drawn_at_random(self, names: list[str]) -> list[str]:
        if not (names := [name for name in names if self.tensors[name].is_floating_point()]):
            return []
        builds = []
        for seed in (0, 1):
            with self.specimen.conditions(seed):
                builds.append(dict(named_tensors(self.specimen.build())))
        one, other = builds
        return [name for name in names if name in one and name in other and not one[name].equal(other[name])]

    @cached_property
    def count(self) -> int:
        """Of its weights' numbers."""
        return sum({id(weight): weight.numel() for weight in self.weights.values()}.values())

    def name_of(self, weight: Tensor) -> str | None:
        return next((name for name, tensor in self.tensors.items() if tensor is weight), None)

    def roles(self, run: Pass) -> Roles:
        """Raises Unreadable."""
        return Roles(run.tape, list({id(weight): weight for weight in self.weights.values()}.values()))

    @cached_property
    def first_roles(self) -> Roles:
        return self.roles(self.first)

    @property
    def parameters(self) -> list[str]:
        """The names of what it is called with."""
        function = getattr(self.module, "forward", self.module)
        return list(inspect.signature(function).parameters) if inspect.isroutine(function) else []

    @cached_property
    def construction(self) -> Tape:
        """A record of its constructor, as far as that could be made. A trained model's is empty."""
        tape = Tape(self.name)
        with self.specimen.conditions():
            try:
                if not self.is_trained:
                    tape.record(self.specimen.recipe.build, self.sizes)
            except Exception:  # the user's constructor. The tape only serves to find a better line
                return tape
        return tape


def _is_learned(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def named_tensors(root: object) -> Iterator[tuple[str, Tensor]]:
    """Under the names that `state_dict` would give them, if all were registered."""
    held: dict[int, dict[str, list[nn.Module | Tensor]]] = {}
    for owner, name, member in members(root):
        held.setdefault(id(owner), {}).setdefault(name, []).append(member)

    def inside(module: object, prefix: str, around: tuple[object, ...]) -> Iterator[tuple[str, Tensor]]:
        for name, items in held.get(id(module), {}).items():
            container = vars(module).get(name)
            keys = [f".{key}" for key in (container if isinstance(container, dict) else range(len(items)))]
            for key, item in zip(keys if isinstance(container, list | tuple | dict) else [""], items, strict=False):
                if isinstance(item, Tensor):
                    yield f"{prefix}{name}{key}", item
                elif not any(item is outer for outer in around):
                    yield from inside(item, f"{prefix}{name}{key}.", (*around, item))

    return inside(root, "", (root,))
