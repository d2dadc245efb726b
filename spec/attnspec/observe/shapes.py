"""The tables that `attnspec shapes` prints: the stages and the sizes of each attention that runs."""

from attnspec.observe.observation import ComponentError, first_pass
from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Recipe
from attnspec.observe.stages import stages
from attnspec.observe.stops import reason
from attnspec.result import ShapeTable
from attnspec.trace.errors import Unreadable


def shape_tables(recipes: list[Recipe], wanted: dict[str, int]) -> tuple[list[ShapeTable], list[str]]:
    """A table for each attention that runs, and why the others do not. `wanted` holds the sizes that were asked for."""
    tables, reasons = [], []
    for recipe in recipes:
        try:
            tables += [_table(site, wanted) for site in first_pass(recipe, "open", {}).sites]
        except ComponentError as stop:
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
    if site.feeds[0].linear_maps and site.h * d_k != site.d_model:
        notes.append(f"h·d_k = {site.h * d_k} is not d_model. That is legal, since W^O maps h·d_v back to d_model.")
    if fixed := [name for name, size in seen.items() if wanted.get(name, size) != size]:
        notes.append(f"The code does not take {' or '.join(fixed)} from the config.")
    return ShapeTable(site.call.owner().name, stages(site, Scores(site)), notes)
