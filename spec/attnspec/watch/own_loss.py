"""For `check`: call the loss that a model computes in `forward` when it is given labels."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from attnspec.adapter import TorchComponent
from attnspec.observe.observation import ComponentError, built
from attnspec.observe.specimen import Recipe, Specimen, UnrecordedCall
from attnspec.subject import Offer, Subject
from attnspec.trace.errors import Unreadable
from attnspec.trace.lines import Lines
from attnspec.trace.tape import tensors_in
from attnspec.watch.losses import Scoring, heads_of
from attnspec.watch.places import ModelCall
from attnspec.watch.values import Value
from attnspec.watch.watcher import Watcher


def observe_own_losses(offers: list[Offer], forwards: set[str], lines: Lines) -> Iterator[Subject]:
    """Of the models whose `forward` is one of these. The lines that a loss runs are added to `lines`."""
    recipes = [offer.recipe for offer in offers if isinstance(offer, TorchComponent) and not offer.recipe.flag]
    return (_observe(recipe, lines) for recipe in recipes if f"{recipe.name}.forward" in forwards)


def _observe(recipe: Recipe, lines: Lines) -> Subject:
    """Whether labels come shifted is up to the caller, so the shift is not judged."""
    try:
        specimen = built(recipe, recipe.sizes)
    except ComponentError:  # the check reports that
        return Subject()
    for arguments in _calls_with_labels(specimen):
        ran = Lines()
        for loss in _losses(specimen, arguments, ran):
            with suppress(Unreadable):  # it stays listed as not covered
                if (heads := heads_of(loss)) and (labels := Scoring(loss, heads[0]).observe()):
                    lines.add(ran)
                    note = f"The loss at {labels.place.cited} was called, but only `attnspec run` sees its shift."
                    return Subject(parts=[("labels", labels)], notes=[note])
    return Subject()


def _losses(specimen: Specimen, arguments: dict[str, Any], ran: Lines) -> list[Value]:
    """The single numbers that the call returns."""
    watcher = Watcher(steers=False)
    with specimen.conditions(), watcher.watching(), ran.noting():
        try:
            returned = specimen.module(**arguments)
        except Exception:  # that argument does not take such labels, and the user's code may raise anything
            return []
        return [
            value for tensor in tensors_in(returned) if not tensor.dim() and (value := watcher.recorder.find(tensor))
        ]


def _calls_with_labels(specimen: Specimen) -> Iterator[dict[str, Any]]:
    """The binding's call, with its tokens for each argument in turn that it leaves at None."""
    module, calls = specimen.module, list[ModelCall]()
    if not isinstance(module, nn.Module):
        return

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(ModelCall(module, args, kwargs, specimen.building.stack.root.made_at, is_training=True))

    with module.register_forward_pre_hook(note, with_kwargs=True):
        UnrecordedCall(specimen, specimen.recipe.call, training=True)
    given = calls[0].by_name() if calls else {}
    tokens = [value for value in given.values() if isinstance(value, Tensor) and not value.is_floating_point()]
    for name, parameter in inspect.signature(module.forward).parameters.items():
        if given.get(name, parameter.default) is None:
            yield from (given | {name: ids.long().contiguous()} for ids in reversed(tokens))
