"""What a target holds that can be compared."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from attnspec.account.inventory import Inventory
from attnspec.adapter import TorchComponent, unchecked
from attnspec.bind.names import meaning
from attnspec.checker import SHIPPED, inventory_around, inventory_of
from attnspec.comparison.lending import borrowed, unwritten
from attnspec.decoder_offer import DecoderOffer
from attnspec.huggingface.models import is_model, small
from attnspec.observe.decoders import Decoder
from attnspec.observe.specimen import Recipe, wanted_by
from attnspec.paper.cases import MASKS, Sizes
from attnspec.subject import Offer

Source = str | type | FunctionType | nn.Module
_KEY_HEADS = "num_key_value_heads"


@dataclass
class Entry:
    """One component, in one way to build and call it."""

    recipe: Recipe
    assumed: str | None = None
    trained: Callable[[], nn.Module] | None = None  # gives it with weights of its own
    is_guessed: bool = False  # nobody has said how to call it
    makes_masks: bool = False
    decoder: Decoder | None = None  # if it has a cache
    fields: dict[str, int] = field(default_factory=dict)  # for a Hugging Face config, unless the target gives them

    @property
    def sequences(self) -> set[str]:
        return set(wanted_by(self.recipe.call)) - set(MASKS)

    def recipe_at(self, sizes: Sizes) -> Recipe:
        """A guessed adapter builds a Hugging Face model at sizes of its own, whichever it is given."""
        if not self.is_guessed or (sizes == self.recipe.sizes and not self.fields):
            return self.recipe
        package = _Attnspec(small=lambda model, **fields: small(model, sizes, **(self.fields | fields)))
        return replace(self.recipe, build=_with({"attnspec": package}, self.recipe.build))

    @property
    def is_main(self) -> bool:
        return not self.recipe.partial and not self.recipe.flag


@dataclass
class Target:
    entries: list[Entry] = field(default_factory=list)
    obstacles: list[tuple[str, str]] = field(default_factory=list)  # what cannot be run, and why
    is_library: bool = False  # it offers parts to choose from
    modules: dict[str, ModuleType] = field(default_factory=dict)  # by the names that its guessed adapter has for them
    only_file: str | None = None  # the one of those that it names, unless it is a folder
    is_named: bool = False  # as `model.py:Class` is
    has_arguments: bool = False

    @property
    def names(self) -> set[str]:
        return {entry.recipe.name for entry in self.entries} | {name for name, _ in self.obstacles}

    def use_of(self, entry: Entry) -> tuple[set[str], int]:
        """Its sequences, and how many earlier entries use its component on those, with other settings."""
        earlier = takewhile(lambda other: other is not entry, self.entries)
        alike = (each for each in earlier if each.recipe.name == entry.recipe.name and each.is_main)
        return entry.sequences, sum(each.sequences == entry.sequences for each in alike)

    def grouped(self, entry: Entry, built: object) -> Entry | None:
        """The same component with half as many key heads as query heads, if it may have a setting for that."""
        if entry.trained:
            return None
        if is_model(built):
            flag = f"{_KEY_HEADS}={entry.recipe.sizes.h // 2}"
            recipe, assumed = replace(entry.recipe, flag=flag), entry.assumed and f"{entry.assumed}; {flag}"
            return replace(entry, recipe=recipe, assumed=assumed, fields={_KEY_HEADS: entry.recipe.sizes.h // 2})
        alike = (e for e in self.entries if e.recipe.name == entry.recipe.name and e.sequences == entry.sequences)
        return next((e for e in alike if meaning((e.recipe.flag or "").partition("=")[0]) == "kv_heads"), None)

    def as_built_in(self, entry: Entry, other: "Target") -> Entry | None:
        """The entry's own words, with the other target's files in the place of this one's."""
        if not self.modules or not other.modules or other.has_arguments or entry.trained:
            return None
        if other.is_named and entry.is_main and entry.recipe.name not in other.names:
            return None
        files = {name: other.modules.get(name) for name in self.modules}
        if self.only_file and other.only_file:
            files[self.only_file] = other.modules[other.only_file]
        decoder = entry.decoder
        if decoder:
            step, empty = _with(files, decoder.step), _with(files, decoder.empty)
            decoder = replace(decoder, recipe=_recipe_with(files, decoder.recipe), step=step, empty=empty)
        return replace(entry, recipe=_recipe_with(files, entry.recipe), decoder=decoder)


def _recipe_with(files: dict[str, ModuleType | None], recipe: Recipe) -> Recipe:
    build, call, overrides = (_with(files, function) for function in (recipe.build, recipe.call, recipe.overrides))
    return replace(recipe, build=build, call=call, overrides=overrides)


def _with(names: Mapping[str, object], function: Any) -> Any:
    """The same function, with other values for some of its globals."""
    return FunctionType(
        function.__code__, {**function.__globals__, **names}, None, function.__defaults__, function.__closure__
    )


def name_of(source: Source) -> str:
    if isinstance(source, str):
        return source
    return type(source).__name__ if isinstance(source, nn.Module) else source.__name__


@contextmanager
def opened(source: Source) -> Iterator[Target]:
    """Raises loader.LoadError."""
    if isinstance(source, str):
        with inventory_of(source) as inventory:
            yield _of_files(inventory, is_library=len(SHIPPED.get(source, ())) > 1)
    else:
        yield _of_object(source)


def _of_files(inventory: Inventory, is_library: bool) -> Target:
    program = inventory.program
    target = _target(list(inventory.offers()), None, is_library)
    if not inventory.adapted and not program.saved:
        catalogue = inventory.binder.catalogue
        target.modules = catalogue.aliases
        target.only_file = catalogue.alias_of(vars(program.entries[0])) if len(program.entries) == 1 else None
        target.is_named, target.has_arguments = program.name is not None, program.arguments is not None
    return target


def _of_object(source: type | FunctionType | nn.Module) -> Target:
    inventory = inventory_around(source)
    if not isinstance(source, nn.Module):
        return _target(list(takewhile(_is_whole, inventory.offers())), None)
    # An adapter's text asks for a copy of the instance at every guess, and that must not copy its weights.
    inventory.binder.scope["attnspec"] = _Attnspec(copied=borrowed)
    with unwritten([source]):
        return _target(list(takewhile(_is_whole, inventory.offers())), partial(_itself, source))


class _Attnspec(SimpleNamespace):
    """The package, but for the names that it is given."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["attnspec"], name)


def _itself(module: nn.Module) -> nn.Module:
    return module


def _is_whole(offer: Offer) -> bool:
    """The parts of a class are bound after it, and are compared inside it."""
    return not isinstance(offer, TorchComponent) or (not offer.recipe.partial and offer.padding is None)


def _target(offers: list[Offer], trained: Callable[[], nn.Module] | None, is_library: bool = False) -> Target:
    target = Target(is_library=is_library)
    for offer in sorted(offers, key=lambda offer: isinstance(offer, DecoderOffer)):
        if isinstance(offer, TorchComponent):
            own = offer.trained and cache(offer.trained)
            is_guessed = offer.assumed is not None and (trained is not None or not own)
            target.entries.append(
                Entry(offer.recipe, offer.assumed, trained or own, is_guessed, offer.padding is not None)
            )
        elif isinstance(offer, DecoderOffer):
            named = (entry for entry in target.entries if entry.recipe.name == offer.decoder.recipe.name)
            for entry in (each for each in named if offer.decoder.step and not each.recipe.flag):
                if entry.sequences == Entry(offer.decoder.recipe).sequences:
                    entry.decoder = offer.decoder
        elif isinstance(offer, unchecked):
            target.obstacles.append((offer.name, offer.reason))
        elif not is_library:
            why = "It is no torch module or function, and so has no steps to compare. `attnspec check` judges it."
            target.obstacles.append((type(offer).__name__, why))
    return target
