"""Whether the code raises on the input that it is meant for. In doubt, an error comes from a guess."""

import re
from collections.abc import Container, Iterable
from dataclasses import replace

import torch
from torch import nn

from attnspec.bind import names
from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.certain_crashes import has_guessed_objects, raises_on_any_arguments
from attnspec.bind.failed_steps import (
    is_shape_clash,
    may_have_met_none,
    met_none,
    numbers_in,
    operands,
    steps_of,
)
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.slot_options import SIZES
from attnspec.bind.slots import Slot
from attnspec.bind.traits import holds_attention, is_named_a_part
from attnspec.bind.trials import OutOfBudget, Trial
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import Sizes
from attnspec.trace.frames import is_users, raised_at
from attnspec.trace.graph import is_dense
from attnspec.trace.source import text_at

# The meanings of arguments that are calls, whose own arguments are slots too.
_NESTED_CALLS = ("part", "project part", "config")


def raises_on_valid_input(search: Search, tried: TriedCall, error: BaseException, catalogue: Catalogue) -> bool:
    """Whether the code would raise this on the input that it is meant for."""
    if (inherent := raises_on_any_arguments(search, tried.trial, catalogue)) is not None:
        return inherent
    unsure = (slot for slot in search.slots if not slot.sure and slot.meaning != "flag")  # flags were tried both ways
    if tried.picks or search.globals.needed or any(_may_matter(search, tried, slot) for slot in unsure):
        return False
    run, plan, sizes = tried.trial.run, tried.plan, tried.trial.guess.sizes
    if not run:
        return _cannot_be_built(search, error)
    if not plan or not _is_a_plain_call(search, tried.trial, plan, run) or _may_come_from_sizes(search, tried, error):
        return False
    if may_have_met_none(error) or _may_come_from_masks(search, tried.trial, plan, run, error):
        return False
    return _took_the_input(run, sizes, error) or _stops_in_a_part(search, run, error, catalogue)


def _cannot_be_built(search: Search, error: BaseException) -> bool:
    """Whether the constructor is at fault: each argument was a plainly named size, and no other sizes did better."""
    simple = (slot for slot in search.slots if slot.meaning not in _NESTED_CALLS)
    passed = [(slot.meaning, text) for slot in simple if (text := slot.text({}))]
    all_plain = all(meaning in SIZES and text.startswith(("s.", "0", '"')) for meaning, text in passed)
    if isinstance(search.template, str) or not all_plain or search.globals.needs_launcher:
        return False
    if met_none(error):  # the None is the code's own, unless an argument of ours may have held it
        return not search.has_meaning("none", *_NESTED_CALLS)
    where = f"{text_at(raised_at(error, ''))} {steps_of(error)[-1].frame.f_globals.get('__name__')}"
    is_a_bad_value = type(error) in (ValueError, RuntimeError, IndexError) and not names.mentions_gpu_or_files(where)
    return is_a_bad_value and not _shows_a_number_of_the_code(search, error)


def _shows_a_number_of_the_code(search: Search, error: BaseException) -> bool:
    """Whether the error shows a literal or a global of the code's, with which our sizes may have to agree."""
    return _shows_any(error, {*search.globals.literals, *search.globals.values.values()})


def _shows_any(error: BaseException, numbers: Container[object]) -> bool:
    """Whether the error shows one of these numbers. Small ones do not count, since they are axes."""
    return any(number > Sizes.S and number in numbers for number in numbers_in(error))


def _is_a_plain_call(search: Search, trial: Trial, plan: Plan, run: Pass) -> bool:
    """Whether nothing in the call was guessed, and the search was not cut short."""
    if has_guessed_objects(search) or plan.layout != USUAL_LAYOUT or search.bench.budget < 0 or plan.unknowns:
        return False
    # Segments are filled with zeros, which are always valid.
    if any(names.meaning_in_call(argument.name) != "segments" for argument in plan.options):
        return False
    if _takes_vectors_for_labels(run):
        return False
    # Vectors beside tokens may have been meant as anything.
    return trial.needs_memory or not (run.tape.lookups and any(node.roots for node in run.tape.inputs.values()))


def _takes_vectors_for_labels(run: Pass) -> bool:
    """Whether the code turns a sequence of our vectors into whole numbers, as it would one-hot labels."""
    vectors = {node for node in run.tape.inputs.values() if node.roots}
    return any(node.value.dtype == torch.int64 and not vectors.isdisjoint(node.parents) for node in run.tape.nodes)


def _may_matter(search: Search, tried: TriedCall, slot: Slot) -> bool:
    """Whether this argument may have caused the error.

    It did not cause a clash of shapes if each of its other values gives the very same error.
    """
    trial, others = tried.trial, slot.others(tried.picks)
    if not tried.plan or not others or slot.meaning not in ("unknown", "d_model", "hidden"):
        return True
    if not isinstance(trial.error, RuntimeError) or len(numbers_in(trial.error)) < 2:
        return True
    if any(isinstance(value, nn.Parameter | nn.Linear) for value in operands(trial.error)):
        return True  # weights may be made for an input of another shape
    fresh = search.restarted()
    guesses = (search.rebuilt(trial.guess, {**tried.picks, slot: option}) for option in others)
    try:
        return any(fresh.attempt(guess, tried.plan).obstacle != trial.obstacle for guess in guesses)
    except OutOfBudget:
        return True


def _may_come_from_sizes(search: Search, tried: TriedCall, error: BaseException) -> bool:
    sizes = tried.trial.guess.sizes
    if not sizes.d_k == sizes.d_v == sizes.d_model // sizes.h:  # the code fixed sizes that do not agree
        return True
    if (search.slots and shows_a_stated_size(search, sizes, error)) or _holds_a_shared_module(search, tried.trial):
        return True
    widths = [slot for slot in search.slots if slot.meaning in ("d_model", "hidden")]
    if len(widths) < 2 or isinstance(error, TypeError | UnboundLocalError):
        return False
    return sum(_may_matter(search, tried, slot) for slot in widths) > 1


def shows_a_stated_size(search: Search, sizes: Sizes, error: BaseException, agreeing: Iterable[int] = ()) -> bool:
    """Whether the error has a number that is written in the code, which the input may have to agree with.

    The input is known to agree with the numbers in `agreeing`.
    """
    return _shows_any(error, search.globals.literals - sizes.of_sequences - set(agreeing))


def _holds_a_shared_module(search: Search, trial: Trial) -> bool:
    """Whether a new instance holds a module that it did not build, such as a singleton made for an earlier guess."""
    fresh = search.restarted().bench.build(trial.guess)
    if isinstance(fresh, Exception) or not isinstance(fresh.module, nn.Module):
        return False
    constructors = (getattr(type(part).__init__, "__code__", None) for part in fresh.module.modules())
    return any(code and is_users(code.co_filename) and code not in fresh.built_lines.entered for code in constructors)


def _may_come_from_masks(search: Search, trial: Trial, plan: Plan, run: Pass, error: BaseException) -> bool:
    """Whether a mask may have caused the error. Not if none was used, or if the same happens without them."""
    place = raised_at(error, "")
    masks = [node for node in run.tape.inputs.values() if not node.roots and not node.ids]
    if not names.says_mask(text_at(place)) and not any(n.follows(mask) for n in run.graph.live for mask in masks):
        return False
    other = search.attempt(trial.guess, plan.without_masks()).error if search.bench.budget > 0 else None
    return not other or (raised_at(other, ""), type(other)) != (place, type(error))


def _took_the_input(run: Pass, sizes: Sizes, error: BaseException) -> bool:
    """Whether the code accepted the input.

    It did if the input passed a linear map, or if the tokens were embedded and then sizes that we chose clashed with
    each other.
    """
    ours = {*replace(sizes, max_len=0).of_sequences, 1, 2}
    embedded = bool(run.tape.lookups) and is_shape_clash(error) and {*numbers_in(error)} <= ours
    return embedded or any(map(is_dense, run.graph.live))


def _stops_in_a_part(search: Search, run: Pass, error: BaseException, catalogue: Catalogue) -> bool:
    """Whether the error is in a part of a model that takes tokens, so that the shape of the part's input is known.

    This is asked of an error that came before any linear map, which otherwise suggests a wrongly shaped input.
    """
    every, name = catalogue.definitions.values(), raised_at(error, "").component
    home = next((d for d in every if d.name == name and d.is_module), None)
    if not home or not run.graph.live or _shows_a_number_of_the_code(search, error):
        return False
    if home.has_attention:
        return bool(run.tape.lookups)
    models = [d for d in every if home in d.reach and holds_attention(d)]
    source = "\n".join(part.source for model in models for part in model.reach)
    of_tokens = "Embedding(" in source and not re.search(r"nn\.\w+2d", source)
    per_head = any(model.has_attention for model in models) or names.works_on_heads(home.name)
    return is_named_a_part(home) and of_tokens and not per_head
