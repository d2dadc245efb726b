"""The shape table: each stage of an attention, with the shape and the line that it has in the code."""

from dataclasses import replace

from attnspec.observe.observation import Stopped, built
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Recipe
from attnspec.observe.stops import reason
from attnspec.result import ShapeTable, Stage
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node


def stages(site: Site, scores: Scores) -> list[Stage]:
    def stage(name: str, symbols: str, node: Node) -> Stage:
        return Stage(name, symbols, node.shape, node.place.file, node.place.line)

    found = [replace(stage("input", "(B, L, d_model)", site.feeds[0].source), file=None, line=None)]
    for name, width, feed in zip("qkv", ("d_k", "d_k", "d_v"), site.feeds, strict=True):
        found += [stage(f"{name} projected", f"(B, L, h·{width})", dense) for dense in feed.denses[:1]]
    for name, width, rows in zip("qkv", ("d_k", "d_k", "d_v"), site.rows, strict=True):
        node, last = rows.nodes[0], rows.index.shape[-1]
        if node.shape[-1] != last and node.live_parents:  # K, before it is transposed for the product
            node = node.live_parents[0]
        found.append(stage(f"{name} split", f"(B, h, L, {width})", node))
    found += [
        stage("scores", "(B, h, L, L)", site.products[0]),
        stage("weights", "(B, h, L, L)", scores.softmax.nodes[0]),
        stage("weights · V", "(B, h, L, d_v)", site.mixes[0]),
        *(stage("concatenated", "(B, L, h·d_v)", dense.live_parents[0]) for dense in site.w_o[:1]),
    ]
    return [*found, stage("output", "(B, L, d_model)", site.out)] if site.w_o else found


def shape_tables(recipes: list[Recipe], wanted: dict[str, int]) -> tuple[list[ShapeTable], list[str]]:
    """A table for each attention that runs, and why the others do not. `wanted` holds the sizes that were asked for."""
    tables, reasons = [], []
    for recipe in recipes:
        try:
            run = built(recipe, recipe.sizes).record(recipe.call, "open", {})
            if run.error:
                raise Stopped(run.error)
            tables += [_table(site, wanted) for site in run.sites]
        except Stopped as stop:
            reasons.append(f"{recipe.name}: {stop.error}")
        except Exception as error:  # `reason` says that the error is ours
            reasons.append(f"{recipe.name}: {error if isinstance(error, Unreadable) else reason(error)}")
    return tables, reasons


def _table(site: Site, wanted: dict[str, int]) -> ShapeTable:
    d_k, d_v = (site.rows[i].index.shape[-1] for i in (0, 2))
    seen = {"B": site.B, "L": site.L, "d_model": site.d_model, "h": site.h, "d_k": d_k, "d_v": d_v}
    notes = [
        ", ".join(f"{name}={size}" for name, size in seen.items()) + f"; the keys' L is {site.S}" * (site.S != site.L)
    ]
    if site.feeds[0].denses and site.h * d_k != site.d_model:
        notes.append(f"h·d_k = {site.h * d_k} is not d_model. That is legal, since W^O maps h·d_v back to d_model.")
    if fixed := [name for name, size in seen.items() if wanted.get(name, size) != size]:
        notes.append(f"The code does not take {' or '.join(fixed)} from the config.")
    return ShapeTable(site.call.owner().name, stages(site, Scores(site)), notes)
