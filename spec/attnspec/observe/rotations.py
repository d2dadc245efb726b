"""A rotary function by itself. It is put before an attention of our own, and measured as it would be in a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnspec.observe.observation import Observation
from attnspec.observe.specimen import Recipe
from attnspec.observe.stops import reason
from attnspec.paper.cases import Sizes
from attnspec.parts.attention import Attention
from attnspec.result import Component, Options
from attnspec.subject import Offer, Subject
from attnspec.trace.errors import Unreadable

_KIND = "rotary positions"


def rotation_recipe(recipe: Recipe, turn: Callable[..., Any]) -> Recipe:
    """`turn` takes what the recipe builds, q and k, and returns those two turned."""

    def attend(module: object, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys = turn(module, q=q, k=k)
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, v)

    return replace(recipe, call=attend, sizes=replace(recipe.sizes, S=recipe.sizes.L), partial=True)


def attention_around(recipe: Recipe) -> Attention:
    attentions = Observation(recipe, recipe.sizes).attentions
    if len(attentions) != 1 or not any(projection.turn for projection in attentions[0].projections):
        raise Unreadable("what it does to the queries and the keys is no rotation by position")
    return attentions[0]


@dataclass
class Rotation(Offer):
    recipe: Recipe
    assumed: str | None = None

    def subject(self, options: Options) -> Subject:
        name = self.recipe.name
        try:
            attention = attention_around(self.recipe)
        except Exception as error:  # `reason` tells the user's errors from ours
            return Subject([Component(name, _KIND, False, reason(error), self.assumed)])
        return Subject([Component(name, _KIND, True, None, self.assumed)], [("rotary", attention)])


def rotation(
    build: Callable[[Sizes], Any], *, name: str | None = None, **more: Any
) -> Callable[[Callable[..., Any]], Rotation]:
    """Decorate a function that takes what `build` returns, `q` and `k`, and gives both turned, as (B, h, L, d_k)."""
    return lambda turn: Rotation(rotation_recipe(Recipe(name or turn.__name__, build, turn, **more), turn))
