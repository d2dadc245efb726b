"""What an adapter file says of torch code: how to build a component and how to call it. The rest is observed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnspec.cases import INPUTS, Sizes
from attnspec.observe.builders import observe_builder
from attnspec.observe.observation import observe
from attnspec.observe.specimen import Recipe, Setting, wanted_by
from attnspec.result import Component, Options
from attnspec.subject import Offer, Subject

Call = Callable[..., Any]


@dataclass
class TorchComponent(Offer):
    recipe: Recipe
    assumed: str | None = None
    padding: int | None = None  # set for a mask builder

    def subject(self, options: Options) -> Subject:
        if self.padding is not None:
            return observe_builder(self.recipe, self.padding, self.assumed)
        return observe(self.recipe, self.assumed)


@dataclass
class unchecked(Offer):
    """A component that is there and cannot be checked, which makes the run incomplete."""

    name: str
    reason: str

    def subject(self, options: Options) -> Subject:
        return Subject([Component(self.name, "unknown", False, self.reason)])


def component(
    build: Callable[[Sizes], Any],
    *,
    name: str | None = None,
    sizes: Sizes | None = None,
    settings: Callable[[Sizes], list[Setting]] = lambda _: [],
    causal: bool = False,
    certain: bool = False,
    partial: bool = False,
) -> Callable[[Call], TorchComponent]:
    """Decorate a function that takes what `build` returns, then the inputs that it names, and calls the model."""

    def offer(call: Call) -> TorchComponent:
        if unknown := [input_ for input_ in wanted_by(call) if input_ not in INPUTS]:
            raise TypeError(f"{call.__name__} asks for `{unknown[0]}`; the inputs are {', '.join(INPUTS)}")
        recipe = Recipe(name or call.__name__, build, call, sizes or Sizes(), settings, causal, certain, partial)
        return TorchComponent(recipe)

    return offer


def mask_builder(build: Callable[[Sizes], Any], *, padding: int = 0, **more: Any) -> Callable[[Call], TorchComponent]:
    """As `component`, for a function of `tokens` whose result is true where a query may see a key."""
    return lambda call: TorchComponent(component(build, **more)(call).recipe, padding=padding)
