"""Exercise a component's cache: a prompt and then two steps must give what the whole sequence gives."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from attnspec.account.ledger import Ledger
from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.calls import Plan
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.constructors import constructor
from attnspec.bind.search import Search
from attnspec.bind.signatures import Argument
from attnspec.bind.trials import Bench, Guess
from attnspec.observe.specimen import Specimen, as_tensors
from attnspec.paper.cases import case
from attnspec.paper.oracle import Array, causal
from attnspec.paper.tolerance import close
from attnspec.trace.graph import array
from attnspec.trace.lines import Lines
from attnspec.trace.remedies import Lenient
from attnspec.trace.tape import tensors_in

_EMPTY_CACHES = ("None", "{}", "[]", "[None] * s.N", "[{} for _ in range(s.N)]", "[[] for _ in range(s.N)]")
_START = r"start|offset|^(step|pos|cur\w*_pos|time_?step)$|(past|cache)\w*_(len|length|pos|index|idx)$"
_TOLERANCE = 1e-3  # relative to the output


@dataclass
class _Use:
    """One guess at how the cache is meant to be used."""

    prompt: Plan
    step: Plan
    empty: str = "None"  # an expression for the cache before the prompt
    returned_at: int | None = None  # where a call's result has the new cache; None if the call fills the one it got


def exercise_cache(search: Search, binding: Binding, ledger: Ledger) -> None:
    """Enters the lines of the first use that is right. If some uses remember the prompt and none is, reports that."""
    guess, plan = binding.guess, binding.plan
    assert plan
    unused = [a for a, value in plan.values.items() if value in (None, "None", "False", "0") or "arange" in value]
    values = {argument: value for argument in unused if (value := _value_for(argument))}
    switches = {slot: "True" for slot in search.slots if slot.turned == "True" and names.is_about_a_cache(slot.name)}
    controls = [a.name for a, value in values.items() if value in ("cache", "True", "start")]
    controls += [slot.name for slot in switches]
    if not controls or not {"x", "tokens"} & set(guess.inputs) or "values" in guess.inputs:
        return
    if switches:
        guess = replace(guess, build=search.guess({**binding.picks, **switches}, guess.sizes).build)
    decoder, errors = _Decoder(guess, plan, search.bench.scope), []
    for use in _uses(plan, values, ledger.catalogue) if decoder.expected else ():
        with Lines().noting() as lines:
            steps = decoder.steps(use)
        error = decoder.error(steps)
        if error is not None and error < _TOLERANCE:
            ledger.lines.add(lines)
            return
        if error is not None and decoder.depends_on_the_prompt(use, steps):
            errors.append(error)
    if errors:
        reason = (
            f"With `{controls[0]}`, a prompt and then single steps are off by {min(errors):.0%} from the whole pass. "
            "The cache is wrong, or is meant to be called in another way. Offer it in an adapter: see docs/training.md."
        )
        ledger.reported.append(Unbound(guess.name, reason))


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


def _uses(plan: Plan, values: dict[Argument, str], catalogue: Catalogue) -> Iterator[_Use]:
    """With each empty cache, with and without masks in the steps, and with each place where the cache may return."""
    masked = plan.pinned(values)
    steps = [masked, masked.pinned(dict.fromkeys(plan.masks, "None"))] if plan.masks else [masked]
    if "cache" not in values.values():
        return (_Use(masked, step) for step in steps)
    empties = list(_EMPTY_CACHES)
    for definition in catalogue.definitions.values():
        if definition.is_class and "cache" in definition.name.lower() and not definition.has_attention:
            one = constructor(definition).text({})
            empties += [one, f"[{one} for _ in range(s.N)]"]
    return (_Use(masked, step, empty, at) for empty, step, at in product(empties, steps, (None, 1, 2, 3)))


@dataclass
class _Decoder:
    """Runs the last two positions of a sequence, each time on a new instance. A run that fails gives no outputs."""

    guess: Guess
    plan: Plan  # of the call without a cache
    scope: dict[str, Any]

    @cached_property
    def expected(self) -> list[Array]:
        """The outputs for the whole sequence up to each of the two."""
        use, length = _Use(self.plan, self.plan), self.guess.sizes.L
        outputs = [*self._run(use, [range(length - 1)]), *self._run(use, [range(length)])]
        return outputs if len(outputs) == 2 else []

    def steps(self, use: _Use, other_prompt: bool = False) -> list[Array]:
        end = self.guess.sizes.L
        return self._run(use, [range(end - 2), range(end - 2, end - 1), range(end - 1, end)], other_prompt)[1:]

    def error(self, steps: list[Array]) -> float | None:
        """The larger of the two. None if the steps failed, or have another shape."""
        errors = []
        for whole, step in zip(self.expected, steps, strict=False):
            if (last := _last_position(whole, step)) is None:
                return None
            errors.append(float(np.abs(step - last).max() / np.abs(last).max()))
        return float(np.max(errors)) if errors else None

    def depends_on_the_prompt(self, use: _Use, steps: list[Array]) -> bool:
        others = self.steps(use, other_prompt=True)
        return not all(close(other, step, _TOLERANCE) for other, step in zip(others, steps, strict=False))

    def _run(self, use: _Use, stretches: list[range], other_prompt: bool = False) -> list[Array]:
        """The output for each stretch of positions. The first is the prompt."""
        try:  # the user's constructors, called on a guess
            specimen = Bench(self.scope).specimen(self.guess)
            cache = eval(use.empty, self.scope | {"s": self.guess.sizes})
        except Exception:
            return []
        specimen.train(False)
        outputs = []
        for positions in stretches:
            inputs = _cut(case(self.guess.sizes, "open", {}), positions)
            if other_prompt and not positions.start:
                inputs |= {"x": -inputs["x"], "tokens": inputs["tokens"] % 3 + 1}
            result = self._call(specimen, use.step if positions.start else use.prompt, inputs, positions, cache)
            output, items = next(tensors_in(result), None), _items(result)
            if output is None or (use.returned_at is not None and use.returned_at >= len(items)):
                return []
            outputs.append(array(output))
            cache = cache if use.returned_at is None else items[use.returned_at]
        return outputs

    def _call(
        self, specimen: Specimen, plan: Plan, inputs: dict[str, Array], positions: range, cache: object
    ) -> object:
        """None if it raises."""
        guess = replace(self.guess, body=plan.body())
        call = Bench(self.scope | {"cache": cache, "start": positions.start, "count": len(positions)}).call(guess)
        with specimen.conditions():
            tensors = {name: tensor.detach() for name, tensor in as_tensors(inputs, guess.inputs).items()}
            with Lenient(guess.name).start(call):
                try:
                    return call(specimen.module, **tensors)
                except Exception:  # the user's code, called on a guess
                    return None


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
    """Of a tuple, a dict or an object with fields."""
    if isinstance(result, tuple | list):
        return list(result)
    if isinstance(result, Mapping):
        return list(result.values())
    return [] if isinstance(result, Tensor) else list(getattr(result, "__dict__", {}).values())


def _last_position(whole: Array, step: Array) -> Array | None:
    """Of the whole pass, in the step's shape."""
    if whole.ndim != step.ndim or not step.size:
        return None
    if whole.ndim == 2 and len(whole) % len(step) == 0:  # the samples' positions are flattened
        return whole.reshape(len(step), -1, whole.shape[1])[:, -1] if whole.shape[1] == step.shape[1] else None
    last: Array = whole[tuple(slice(-size, None) for size in step.shape)]
    return last if last.shape == step.shape else None
