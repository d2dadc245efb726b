"""Run a function that builds a mask."""

from dataclasses import replace

import numpy as np

from attnspec.observe.observation import first_pass
from attnspec.observe.specimen import Pass, Recipe
from attnspec.observe.stops import reason
from attnspec.paper.oracle import Array
from attnspec.parts.masks import MaskBuilder
from attnspec.result import Component
from attnspec.subject import Subject
from attnspec.trace.errors import Unreadable
from attnspec.trace.origins import triangle_behind
from attnspec.trace.vocabulary import EQUALITIES, ORDERINGS, TRIANGLES


def observe_builder(recipe: Recipe, padding: int, assumed: str | None, read_at: str | None) -> Subject:
    try:
        run = first_pass(recipe, "masked", {"tokens": padding})
        builder = replace(read_builder(run), read_at=read_at)
    except Exception as error:  # `reason` tells the user's errors from ours
        return Subject([Component(recipe.name, "mask", False, reason(error), assumed)])
    return Subject([Component(recipe.name, "mask", True, None, assumed)], [("mask_builder", builder)])


def _returned_mask(run: Pass) -> Array:
    """What the builder returned, as (B, L, L)."""
    s = run.graph.sizes
    if not run.results:
        raise Unreadable("it returned no tensor")
    mask = run.results[0].value.numpy().astype(bool)
    try:
        return np.broadcast_to(mask[:, 0] if mask.ndim == 4 else mask, (s.B, s.L, s.L))
    except ValueError as error:
        raise Unreadable(f"its mask has the shape {mask.shape}, which does not broadcast to (B, L, L)") from error


def read_builder(run: Pass) -> MaskBuilder:
    allows = _returned_mask(run)
    steps = [node for node in run.tape.nodes if node.place.file]
    triangles = [node for node in steps if node.op in TRIANGLES]
    orderings = [node for node in steps if node.op in TRIANGLES | ORDERINGS]
    equalities = [node for node in steps if node.op in EQUALITIES]
    first = next((node.place for node in orderings or equalities or steps), run.place())
    place = triangle_behind(first) or first  # NumPy may have made the triangle
    return MaskBuilder(
        place=place,
        allows=allows,
        keep=run.inputs["keep"],
        joined_at=next((node.place for node in reversed(steps) if len(node.parents) > 1), place),
        has_triangle=any(map(run.results[0].follows, triangles)),
        composite=len({node.call.name for node in steps}) > 1,
    )
