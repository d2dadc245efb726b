"""Find how a component's cache is called, by trying each way until a prompt and then steps give the whole pass."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch

from attnspec.bind.cache_uses import Controls, Role, StepCall, empty_caches, function_text, step_calls
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Bench
from attnspec.observe.decoders import Decoder, DecoderError, asks_for, items_of, output_in
from attnspec.observe.snapshots import tensors_held
from attnspec.observe.steppings import Steps
from attnspec.parts.steppings import SAME, Departure
from attnspec.trace.lines import Lines

_MOST_USES = 24
_MOST_SINGLY = 4
_MOST_READINGS = 8
# What a prompt can show by itself. If it shows anything else, an argument may have been given in a wrong form.
_OF_A_PROMPT = ("future", "shared", "empty")


@dataclass
class Use:
    """One way to call the cache, and how it went."""

    step: StepCall
    empty: str
    cache_at: int | str | None = None
    is_singly: bool = False  # it takes a prompt token by token
    errors: tuple[float, ...] = ()  # of each call
    lines: Lines | None = None

    @property
    def takes(self) -> str:
        if self.is_singly:
            return "tokens"
        return "chunks" if self.step.takes_chunks else "prompt"

    @property
    def is_right(self) -> bool:
        return not any(error >= SAME for error in self.errors)


@dataclass
class CacheSearch:
    bench: Bench
    steps: Steps
    controls: Controls
    set_ups: list[str]
    catalogue: Catalogue
    is_switched_on: bool  # by its constructor, or always
    first_error: BaseException | None = None  # of a step, after a prompt that had left something behind

    @cached_property
    def uses(self) -> list[Use]:
        """Those that run, up to the first that is right."""
        found: list[Use] = []
        for use in islice(self._candidates(), _MOST_USES):
            if found and found[0].empty in self.set_ups and use.empty not in self.set_ups:
                break  # the code makes its own cache, and one of ours would not show a mistake in that
            try:
                tried = self._tried(use)
                if self._ignores_its_cache(tried):
                    continue
            except DecoderError as failure:
                self.first_error = self.first_error or failure.__cause__
                continue
            found.append(tried)
            if tried.is_right:
                break
        return found

    def _tried(self, use: Use) -> Use:
        decoder = self._decoder(use)
        feed = decoder.feed(self.steps.length)
        with Lines().noting() as lines:
            outputs = self.steps.outputs(decoder, feed)
        return replace(use, errors=tuple(self.steps.errors(outputs, feed)), lines=lines)

    def _ignores_its_cache(self, use: Use) -> bool:
        """Given all the tokens so far, a model needs no cache to be right. Then another prompt changes no step."""
        if "so_far" not in use.step.text:
            return False
        text = use.step.text.replace("so_far", "(so_far if start else so_far + 1)")
        return not use.is_right or self._tried(replace(use, step=StepCall(text, False))).errors[-1] < SAME

    def _decoder(self, use: Use) -> Decoder:
        step, empty = map(self.bench.evaluate, (function_text(use.step.text), f"lambda module, s: {use.empty}"))
        return replace(self.steps.whole, step=step, empty=empty, cache_at=use.cache_at, takes=use.takes)

    def _candidates(self) -> Iterator[Use]:
        for roles in islice(self.controls.readings(), _MOST_READINGS):
            if set(roles.values()) <= {"positions"} and not self.set_ups and not self.is_switched_on:
                continue
            guesses = list(step_calls(self.controls, roles))
            for empty in self._empties(roles):
                yield from self._uses_of(guesses, empty)

    def _empties(self, roles: dict[Argument, Role]) -> list[str]:
        count = list(roles.values()).count("cache")
        return [
            *self.set_ups,
            *(empty_caches(self.steps.instance.module, self.catalogue, count) if count else ["None"]),
        ]

    def _uses_of(self, guesses: list[StepCall], empty: str) -> Iterator[Use]:
        """One call shows whether anything is kept, and where."""
        for is_singly in (False, True):
            for step in guesses:
                try:
                    holders = self._holders(Use(step, empty), 1 if is_singly else self.steps.length - 2)
                except DecoderError:
                    continue
                yield from (
                    Use(each, empty, at, is_singly) for at in holders for each in guesses[guesses.index(step) :]
                )
                return

    def _holders(self, use: Use, count: int) -> list[int | str | None]:
        """Where the first call leaves numbers: in items of its result, or (None) in what it was given or its module."""
        decoder, inputs = self._decoder(use), self.steps.inputs
        with self.steps.instance.running() as module:
            cache = decoder.empty(module, self.steps.instance.sizes)
            before = [tensor.clone() for tensor in tensors_held([module, cache])]
            result = decoder.one_step(module, inputs, range(count), cache)
        after, output = tensors_held([module, cache]), output_in(result)
        is_kept = len(after) != len(before) or not all(map(torch.equal, before, after))
        items = items_of(result) if asks_for(decoder.step, "cache") else []
        returned = [at for at, item in reversed(items) if any(tensor is not output for tensor in tensors_held(item))]
        return [*returned, None] if is_kept else returned

    def singly(self) -> Use | None:
        """One that is right if the prompt too is fed token by token."""
        for use in self.uses[:_MOST_SINGLY]:
            with suppress(DecoderError):
                tried = self._tried(replace(use, is_singly=True))
                if tried.is_right:
                    return tried
        return None

    @cached_property
    def remembering(self) -> list[Use]:
        """Only these show a cache at all. What else a call keeps may be a table, or a record for its caller."""
        return list(filter(self._remembers, self.uses))

    def _remembers(self, use: Use) -> bool:
        """Whether its last output moves with the prompt."""
        decoder, inputs = self._decoder(use), self.steps.inputs
        feed = decoder.feed(self.steps.length)
        other = {name: torch.cat([inputs[name][:, 1:2], inputs[name][:, 1:]], 1) for name in ("x", "tokens")}
        try:
            usual, moved = (self.steps.outputs(decoder, feed, each)[-1] for each in (inputs, inputs | other))
        except DecoderError:
            return False
        return bool((usual - moved).abs().max() > SAME * usual.abs().max())

    def convicting(self) -> Use | None:
        """Of the wrong uses the one that gets furthest, if no other way to call the code could mend what it shows."""
        best = max((use for use in self.remembering if use.step.is_complete), key=_right_calls, default=None)
        if not best or any(_right_calls(use) > _right_calls(best) for use in self.remembering):
            return None
        decoder = self._decoder(best)
        departure = self.steps.stepping(decoder, "steps", decoder.feed(self.steps.length)).departure()
        return best if departure and not self._may_be_our_doing(best, departure) else None

    def _may_be_our_doing(self, use: Use, departure: Departure) -> bool:
        if not _right_calls(use):
            return departure.symptom not in _OF_A_PROMPT
        if departure.symptom in ("dropped", "cut") and use.cache_at is not None:
            return True  # a model may return the new keys alone, for its caller to join
        if departure.symptom in ("position", "cut"):  # its caller may be meant to supply the positions, or to count
            return self._has_other_inputs(use) or self._has_a_counter(use)
        return False

    def _has_other_inputs(self, use: Use) -> bool:
        """Whether it takes a table of positions, or anything else that was not understood."""
        plan, controls = self.controls.plan, self.controls
        known = {*plan.sequences, *plan.masks, *controls.roles}
        given = (value for argument, value in plan.values.items() if argument not in known and value)
        is_left_out = any(
            argument.flag is None and plan.values[argument] in (None, "None") for argument in controls.unknown
        )
        return is_left_out or any("(" in value for value in given)

    def _has_a_counter(self, use: Use) -> bool:
        """Whether a method that has not run adds to an attribute, as a cache's `advance` does."""
        assert use.lines
        for definition in self.catalogue.definitions.values():
            trees = {function.__code__: tree for function, tree in definition.trees_by_function.items()}
            if definition.is_class and not use.lines.entered.isdisjoint(trees):
                idle = (tree for code, tree in trees.items() if code not in use.lines.entered)
                if any(map(_moves_a_counter, idle)):
                    return True
        return False


def _right_calls(use: Use) -> int:
    return next((number for number, error in enumerate(use.errors) if error >= SAME), len(use.errors))


def _moves_a_counter(method: ast.FunctionDef) -> bool:
    if method.name == "__init__":
        return False
    for node in ast.walk(method):
        match node:
            case ast.AugAssign(ast.Attribute()) | ast.Assign([ast.Attribute()], ast.Name() | ast.BinOp()):
                return True
    return False
