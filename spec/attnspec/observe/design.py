"""A component's design, as rows for `attnspec shapes`."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from attnspec.observe.observation import ComponentError, first_pass
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import Recipe
from attnspec.paper.masks import Window, window_of
from attnspec.parts.attention import Attention
from attnspec.parts.design import design_of, window_in_words
from attnspec.parts.layers import Layer, Stack
from attnspec.subject import Subject
from attnspec.trace.errors import Unreadable

Row = tuple[str, str]
_LONG = 140  # positions; enough to show a window of 128


def design_rows(recipe: Recipe, subject: Subject, under_flags: list[Recipe]) -> list[Row]:
    """A topic and its words for each row. `under_flags` are the same component with one setting changed in each."""
    attentions = [part for part in subject.of("attention") if isinstance(part, Attention)]
    attentions = attentions[0].peers if attentions else []
    designs = [design_of(attention) for attention in attentions]
    if any(a.role in ("stack", "alone") and not a.window and a.masking("open").how != "none" for a in attentions):
        _add_wide_windows(recipe, designs)
    layers = [layer for part in subject.of("stack") if isinstance(part, Stack) for layer in part.layers]
    rows = [("layers", _layers(layers))] if layers else []
    rows += _merged(designs)
    if not any("window" in design for design in designs):  # it may be wider than any run
        narrowed = ((other.flag, window) for other in under_flags for window in _windows(other) if window)
        rows += [("window", f"with {flag}, {window_in_words(window)}") for flag, window in dict.fromkeys(narrowed)]
    return rows


def _add_wide_windows(recipe: Recipe, designs: list[dict[str, str]]) -> None:
    """Add the windows that show only on a long sequence."""
    longer = replace(recipe.sizes, B=2, L=_LONG, max_len=_LONG + 1)
    for design, window in zip(designs, _windows(replace(recipe, sizes=longer)), strict=False):
        if window:
            design.setdefault("window", window_in_words(window))


def _windows(recipe: Recipe) -> list[Window | None]:
    """The window of each attention. The list is empty if the component does not run."""
    try:
        return [window_of(Scores(site).sees) for site in first_pass(recipe, "open", {}).sites]
    except (ComponentError, Unreadable):
        return []


def _layers(layers: list[Layer]) -> str:
    kinds = (", ".join(sublayer.kind for sublayer in layer.sublayers) for layer in layers)
    return "; ".join(f"{len(list(same))} × ({kind})" for kind, same in groupby(kinds))


def _merged(designs: list[dict[str, str]]) -> list[Row]:
    """Each choice once, with the attentions that make it if those are not all."""
    making: dict[Row, list[str]] = defaultdict(list)
    for number, design in enumerate(designs, 1):
        for row in design.items():
            making[row].append(str(number))
    topics = [topic for topic, _ in making]
    return [
        (topic, words if len(numbers) == len(designs) else f"{words} (attention {', '.join(numbers)})")
        for (topic, words), numbers in sorted(making.items(), key=lambda item: topics.index(item[0][0]))
    ]
