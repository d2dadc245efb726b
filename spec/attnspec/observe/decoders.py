"""Run a model through its cache, or on a whole prefix at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.observe.snapshots import Snapshot
from attnspec.observe.specimen import Recipe, Specimen, wanted_by
from attnspec.paper.cases import Sizes, case
from attnspec.paper.oracle import causal
from attnspec.trace.graph import array
from attnspec.trace.remedies import Lenient
from attnspec.trace.tape import tensors_in

Call = Callable[..., Any]
Inputs = dict[str, Tensor]
Feed = tuple[int, ...]  # the number of tokens in each call

STEP_INPUTS = ("cache", "start", "positions", "so_far")  # a step may ask for these beside the usual inputs
FIRST_WORD = 4  # lower ids often mark padding, a start or an end


class DecoderError(Exception):
    """The user's code raised, or returned no output. What it raised is in `__cause__`."""


@dataclass
class Decoder:
    """All that an adapter says of a model that decodes. `recipe.call` is its whole pass."""

    recipe: Recipe
    step: Call | None = None
    empty: Callable[[Any, Sizes], object] = lambda module, s: None  # the cache before the prompt
    cache_at: int | str | None = None  # where a step's result has the next cache; None if the step fills its own
    takes: str = "chunks"  # the most that a step takes: "tokens" one by one, one "prompt", or "chunks" at any time
    reset: Call | None = None
    generate: Sequence[Call] = ()
    pads_left: bool = False  # it works out the positions of a padded batch by itself

    @staticmethod
    def inputs(sizes: Sizes) -> Inputs:
        """Inputs with causal masks and no padding. The first sample has no token twice."""
        arrays = case(sizes, "open", {})
        words = np.arange(sizes.B * sizes.L).reshape(sizes.B, sizes.L) % max(min(sizes.vocab - FIRST_WORD, 6), 1)
        arrays |= {"tokens": words + min(FIRST_WORD, sizes.vocab - 1), "causal": causal(sizes.L)}
        arrays["mask"] = arrays["mask"] & arrays["causal"]
        return {name: torch.tensor(value) for name, value in arrays.items()}

    def feed(self, length: int) -> Feed:
        """How many tokens each call gets: a prompt and then two steps, or else one at a time."""
        return (1,) * length if self.takes == "tokens" else (length - 2, 1, 1)

    def whole(self, module: object, inputs: Inputs, end: int) -> Tensor:
        """The output of one call on the first `end` positions."""
        return output_in(self.recipe.call(module, **_cut(inputs, wanted_by(self.recipe.call), 0, end)))

    def stepped(self, module: object, inputs: Inputs, feed: Feed) -> list[Tensor]:
        """The output of each call, when the inputs are fed through the cache so many positions at a time."""
        cache, start, outputs = self.empty(module, self.recipe.sizes), 0, []
        for count in feed:
            result = self.one_step(module, inputs, range(start, start + count), cache)
            outputs.append(output_in(result))
            cache = cache if self.cache_at is None else dict(items_of(result))[self.cache_at]
            start += count
        return outputs

    def one_step(self, module: object, inputs: Inputs, positions: range, cache: object) -> object:
        assert self.step
        return self.step(module, **_cut(inputs, wanted_by(self.step), positions.start, positions.stop, cache))


def _cut(inputs: Inputs, names: list[str], start: int, end: int, cache: object = None) -> dict[str, Any]:
    """The named inputs for one call, whose queries are the positions `start:end` and whose keys are `:end`."""

    def cut(name: str) -> object:
        match name:
            case "cache":
                return cache
            case "start":
                return start
            case "positions":
                return torch.arange(start, end)
            case "so_far":
                return inputs["tokens"][:, :end].clone()
            case "x" | "tokens" | "memory_mask":
                return inputs[name][:, start:end].clone()
            case "mask" | "causal":
                return inputs[name][..., start:end, :end].clone()
            case "keep":
                return inputs[name][:, :end].clone()
            case "lengths":
                return inputs[name].clamp(max=end)
        return inputs[name].clone()

    return {name: cut(name) for name in names}


def output_in(result: object) -> Tensor:
    outputs = (tensor for tensor in tensors_in(result) if tensor.dim() > 1 and tensor.is_floating_point())
    if (output := next(outputs, None)) is None:
        raise DecoderError("it returned no tensor of outputs")
    return output


def items_of(result: object) -> list[tuple[Any, object]]:
    """The items of a tuple, a dict or an object with fields, each with its index or name."""
    if isinstance(result, tuple | list):
        return list(enumerate(result))
    if isinstance(result, Mapping):
        return list(result.items())
    return [] if isinstance(result, Tensor) else list(getattr(result, "__dict__", {}).items())


def asks_for(call: Call | None, name: str) -> bool:
    return call is not None and name in wanted_by(call)


class Instance:
    """One built model. Each run starts in evaluation mode, from the state as built. A run may raise DecoderError."""

    def __init__(self, recipe: Recipe) -> None:
        try:
            self.specimen = Specimen(recipe, recipe.sizes)
        except Exception as error:  # the user's constructor
            raise DecoderError from error
        self.module, self.name, self.sizes = self.specimen.module, recipe.name, recipe.sizes
        self.specimen.train(False)
        self.as_built = Snapshot(self.module)

    @contextmanager
    def running(self, mode: Lenient | None = None, again: bool = False) -> Iterator[Any]:
        """Gives the module. With `again`, it keeps what the last run has left in it."""
        if again:
            self.specimen.train(False)
        else:
            self.as_built.restore()
        try:
            with self.specimen.conditions(), torch.no_grad(), mode or Lenient(self.name):
                yield self.module
        except DecoderError:
            raise
        except Exception as error:  # the user's code, which may be called on a guess
            raise DecoderError from error

    def inputs_for(self, tokens: list[int], pads: int = 0) -> Inputs:
        """The inputs for one sample of these tokens, with `pads` positions of padding in front."""
        inputs = Decoder.inputs(replace(self.sizes, B=1, L=pads + len(tokens)))
        inputs["tokens"] = torch.tensor([[0] * pads + tokens])
        inputs["keep"][:, :pads] = False
        return inputs


def last_rows_error(whole: Tensor, step: Tensor, samples: int) -> float:
    """How far a call's output lies from the last positions of the whole pass's. Other axes raise DecoderError."""
    expected, observed = array(whole), array(step)
    is_flat = 2 in (expected.ndim, observed.ndim)  # the positions are flattened, or only the last is given
    if is_flat and not len(expected) % samples and not len(observed) % samples:
        expected, observed = (each.reshape(samples, -1, each.shape[-1]) for each in (expected, observed))
    if expected.ndim != observed.ndim or expected.shape[-1] != observed.shape[-1] or not observed.size:
        raise DecoderError(f"its output has the shape {observed.shape}, and the whole pass's has {expected.shape}")
    shared = tuple(slice(-min(sides), None) for sides in zip(expected.shape, observed.shape, strict=True))
    if not np.isfinite(expected).all():
        raise DecoderError("its whole pass is not finite")
    distance = np.abs(observed[shared] - expected[shared]).max() / np.abs(expected[shared]).max()
    return float(np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
