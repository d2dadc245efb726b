"""What becomes of an exception that ends an observation: a run to judge, or a reason why nothing was judged."""

from pathlib import Path
from traceback import extract_tb

from attnspec.errors import describe
from attnspec.observe.miscalls import MissingReturn, miscall_behind
from attnspec.observe.observation import ComponentError
from attnspec.observe.plain_runs import PlainCall, confirmed
from attnspec.observe.specimen import Recipe
from attnspec.parts.model import Failure, Run
from attnspec.result import Component
from attnspec.rules import Unchecked
from attnspec.subject import Subject
from attnspec.trace.errors import Mismatch, Unreadable, is_obstacle
from attnspec.trace.frames import raised_at

_PACKAGE = Path(__file__).parents[1]


def stopped_subject(recipe: Recipe, assumed: str | None, stop: Exception) -> Subject:
    """The subject of a component whose first call did not end. It has a run to judge if the code is surely to blame."""

    def with_run(run: Run) -> Subject:
        return Subject([Component(recipe.name, "unknown", True, None, assumed)], [("run", run)])

    error = stop.error if isinstance(stop, ComponentError) else stop
    if isinstance(error, MissingReturn):
        return with_run(Run(error.place, returns_nothing_at=error.place))
    if isinstance(error, Mismatch):
        return with_run(Run(error.place, misfit=Failure(error.place, str(error))))
    place = raised_at(error, recipe.name)
    if not (isinstance(stop, ComponentError) and recipe.certain and place.file) or is_obstacle(error):
        return unchecked_part(recipe, assumed, stop)
    if crash := confirmed(recipe, error, PlainCall(recipe.sizes, training=True), PlainCall(recipe.sizes)):
        views = dict.fromkeys(crash.views_before, False)
        return with_run(Run(place, crash=crash.failure, miscall=miscall_behind(error), views=views))
    ours = f"It cannot be watched. Only under attnspec, and not in plain torch, does it raise {reason(stop)}"
    return unchecked_part(recipe, assumed, Unchecked(ours))


def unchecked_part(recipe: Recipe, assumed: str | None, stop: Exception) -> Subject:
    """The subject of a component that could not be checked.

    If it is also checked inside a model, nothing is said of it, unless the error is ours.
    """
    if not recipe.partial or recipe.flag:
        return Subject([Component(recipe.name, "unknown", False, reason(stop), assumed)])
    if isinstance(stop, ComponentError | Unreadable | Unchecked):
        return Subject()
    return Subject(notes=[f"{recipe.name} was not checked on its own. {reason(stop)}"])


def reason(stop: Exception) -> str:
    error = stop.error if isinstance(stop, ComponentError) else stop
    if isinstance(error, Unchecked):
        return str(error)
    if isinstance(error, Unreadable):
        return f"It ran, but {error}."
    text = describe(error).rstrip(".")
    if isinstance(stop, ComponentError):
        place = raised_at(error, "")
        return f"{text} at {place.cited}, in {place.component}." if place.line else f"{text}."
    ours = [frame for frame in extract_tb(error.__traceback__) if Path(frame.filename).is_relative_to(_PACKAGE)]
    where = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
    return f"attnspec stopped on an error of its own, at {where}: {text}. Please report it."
