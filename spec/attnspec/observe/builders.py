"""Run a function that builds a mask."""

import numpy as np

from attnspec.observe.masking import TRIANGLE
from attnspec.observe.specimen import Pass, Recipe, Specimen
from attnspec.parts.attention import MaskBuilder
from attnspec.result import Component
from attnspec.subject import Subject
from attnspec.trace.errors import describe
from attnspec.trace.source import behind


def observe_builder(recipe: Recipe, padding: int, assumed: str | None) -> Subject:
    try:
        run = Specimen(recipe, recipe.sizes).record(recipe.call, "masked", {"tokens": padding})
        if run.error:
            raise run.error
        return Subject([Component(recipe.name, "mask", True, None, assumed)], [("mask_builder", read_builder(run))])
    except Exception as error:
        return Subject([Component(recipe.name, "mask", False, f"{describe(error)}.", assumed)])


def read_builder(run: Pass) -> MaskBuilder:
    s, allows = run.graph.sizes, run.results[0].value.numpy().astype(bool)
    allows = np.broadcast_to(allows[:, 0] if allows.ndim == 4 else allows, (s.B, s.L, s.L))
    lines = [node for node in run.tape.nodes if node.place.file]
    marked = [node for node in lines if node.op in ("tril", "triu", "le", "lt", "ge", "gt")]
    marked = marked or [node for node in lines if node.op in ("eq", "ne")]
    place = behind((marked or lines)[0].place if lines else run.place(), TRIANGLE)
    joined_at = next((node.place for node in reversed(lines) if len(node.parents) > 1), place)
    has_triangle = any(run.results[0].follows(node) for node in lines if node.op in ("tril", "triu"))
    composite = len({node.call.name for node in lines}) > 1
    return MaskBuilder(place, allows, run.inputs["keep"], joined_at, has_triangle, composite)
