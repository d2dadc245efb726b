"""Exercise a component's cache: a prompt and then one step must give what the whole sequence gives."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.calls import Plan
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.constructors import constructor
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Bench
from attnspec.observe.specimen import Specimen, as_tensors
from attnspec.paper.cases import case
from attnspec.paper.oracle import Array, causal
from attnspec.trace.graph import array
from attnspec.trace.lines import Lines
from attnspec.trace.remedies import Lenient
from attnspec.trace.tape import tensors_in

_EMPTY = ("None", "{}", "[]", "[None] * s.N", "[{} for _ in range(s.N)]", "[[] for _ in range(s.N)]")
_START = r"start|offset|^(step|pos|cur\w*_pos|time_?step)$|(past|cache)\w*_(len|length|pos|index|idx)$"
_TOLERANCE = 1e-3


def _value_for(argument: Argument) -> str | None:
    """What a call with a cache passes for this parameter, in terms of `cache`, `start` and `count`."""
    name = names.words(argument.name)
    if argument.flag is not None or names.argument(name) == "flag":
        return "True" if names.is_about_a_cache(name) else None
    if re.search(_START, name):
        return "start"
    if names.argument(name) == "positions":
        return "torch.arange(start, start + count)" + ("[None]" if name.endswith("ids") else "")
    return "cache" if names.is_about_a_cache(name) and names.argument(name) != "mask" else None


@dataclass
class _Step:
    """How one way of using the cache went."""

    error: float  # relative to the output
    remembers: bool  # the step's output depends on the prompt
    lines: Lines


class Cache:
    def __init__(self, binding: Binding, scope: dict[str, Any], catalogue: Catalogue) -> None:
        assert binding.plan
        self.guess, self.plan, self.scope, self.catalogue = binding.guess, binding.plan, scope, catalogue
        unused = [
            a for a, value in self.plan.values.items() if value in (None, "None", "False", "0") or "arange" in value
        ]
        self.values = {argument: value for argument in unused if (value := _value_for(argument))}

    def exercise(self, lines: Lines) -> Unbound | None:
        """Adds the lines of the first way that gives the whole pass. If ways ran and none did, says so."""
        arguments = [a.name for a, value in self.values.items() if value in ("cache", "True", "start")]
        if not arguments or not {"x", "tokens"} & set(self.guess.inputs) or "values" in self.guess.inputs:
            return None
        errors = []
        for step in self._steps():
            if step.error < _TOLERANCE:
                lines.add(step.lines)
                return None
            if step.remembers:
                errors.append(step.error)
        if not errors:
            return None
        return Unbound(
            self.guess.name,
            f"With `{arguments[0]}`, a prompt and then one step are off by {min(errors):.0%} from the whole pass. The "
            "cache is wrong, or is meant to be called in another way. Offer it in an adapter: see docs/training.md.",
        )

    def _empty_caches(self) -> Iterator[str]:
        yield from _EMPTY if "cache" in self.values.values() else ["None"]
        for definition in self.catalogue.definitions.values():
            if definition.is_class and "cache" in definition.name.lower() and not definition.has_attention:
                one = constructor(definition).text({})
                yield from (one, f"[{one} for _ in range(s.N)]")

    def _steps(self) -> Iterator[_Step]:
        unmasked = self.plan.pinned(dict.fromkeys(self.plan.masks, "None"))
        for empty in self._empty_caches():
            for plan in [self.plan, unmasked] if self.plan.masks else [self.plan]:
                yield from self._step(empty, plan.pinned(self.values))

    def _step(self, empty: str, stepping: Plan) -> Iterator[_Step]:
        """For the cache that was passed in, and for each thing that the prompt returned."""
        whole = self._run([(self.plan, 0, self.guess.sizes.L)], "None", None)
        for returned in (None, 1, 2, 3) if "cache" in self.values.values() else (None,):
            last = self.guess.sizes.L - 1
            calls = [(self.plan.pinned(self.values), 0, last), (stepping, last, last + 1)]
            with Lines().noting() as lines:
                step = self._run(calls, empty, returned)
            if step is not None and whole is not None and (expected := _last_position(whole, step)) is not None:
                error = float(np.abs(step - expected).max() / np.abs(expected).max())
                other = error < _TOLERANCE or self._run(calls, empty, returned, other_prompt=True)
                yield _Step(error, isinstance(other, np.ndarray) and not np.allclose(other, step), lines)

    def _run(
        self, calls: list[tuple[Plan, int, int]], empty: str, returned: int | None, other_prompt: bool = False
    ) -> Array | None:
        """The output of the last of these calls on a new instance, or None if one raises."""
        specimen = Bench(self.scope).specimen(self.guess)
        specimen.train(False)
        try:
            cache, result = eval(empty, self.scope | {"s": self.guess.sizes}), None
            for plan, start, end in calls:
                cache = cache if result is None or returned is None else _items(result)[returned]
                result = self._call(specimen, plan, range(start, end), cache, other_prompt and not start)
            return array(next(tensors_in(result)))
        except Exception:  # the user's code, called on a guess
            return None

    def _call(self, specimen: Specimen, plan: Plan, positions: range, cache: object, shuffled: bool) -> object:
        guess = replace(self.guess, body=plan.body())
        call = Bench(self.scope | {"cache": cache, "start": positions.start, "count": len(positions)}).call(guess)
        inputs = _cut(case(guess.sizes, "open", {}), positions)
        if shuffled:
            inputs |= {"x": -inputs["x"], "tokens": inputs["tokens"] % 3 + 1}
        with specimen.conditions():
            tensors = {name: tensor.detach() for name, tensor in as_tensors(inputs, guess.inputs).items()}
            with Lenient(guess.name).start(call):
                return call(specimen.module, **tensors)


def _cut(inputs: dict[str, Array], positions: range) -> dict[str, Array]:
    """The inputs for these positions as queries, and for all up to their last as keys."""
    queries, end = slice(positions.start, positions.stop), positions.stop
    order = causal(end)[queries]
    return inputs | {
        **{name: inputs[name][:, queries].copy() for name in ("x", "tokens", "memory_mask")},
        "causal": order,
        "mask": inputs["mask"][:, queries, :end] & order,
        "keep": inputs["keep"][:, :end].copy(),
        "lengths": np.minimum(inputs["lengths"], end),
    }


def _items(result: object) -> list[object]:
    if isinstance(result, Tensor):
        return []
    return list(
        result.values()
        if isinstance(result, Mapping)
        else result
        if isinstance(result, tuple | list)
        else vars(result).values()
    )


def _last_position(whole: Array, step: Array) -> Array | None:
    """Of the whole pass, in the step's shape."""
    if whole.ndim == step.ndim == 2 and len(whole) % len(step) == 0:  # the samples' positions are flattened
        return whole.reshape(len(step), -1, whole.shape[1])[:, -1] if whole.shape[1] == step.shape[1] else None
    if whole.ndim != step.ndim:
        return None
    last: Array = whole[tuple(slice(-size, None) for size in step.shape)]
    return last if last.shape == step.shape else None
