"""What an adapter file says of a model that decodes: how to call its cache, and its own decoding loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.adapter import Vocabulary
from attnspec.errors import describe
from attnspec.observe.decoders import STEP_INPUTS, Call, Decoder, DecoderError, Instance
from attnspec.observe.generation import LanguageModel, observe_generation
from attnspec.observe.snapshots import tensors_held
from attnspec.observe.specimen import Override, Recipe, wanted_by
from attnspec.observe.steppings import observe_steps
from attnspec.paper.cases import INPUTS, Sizes
from attnspec.result import Component, Options
from attnspec.subject import Offer, Part, Subject


@dataclass
class DecoderOffer(Offer):
    decoder: Decoder
    assumed: str | None = None

    def subject(self, options: Options) -> Subject:
        subject, name = Subject(), self.decoder.recipe.name
        try:
            for part in self._parts():
                subject.parts.append(part)
        except DecoderError as failure:
            why = f"it raised {describe(failure.__cause__).rstrip('.')}" if failure.__cause__ else str(failure)
            reason = f"Its decoding could not be run: {why}. See docs/modern.md."
            return Subject([Component(name, "unknown", False, reason)], subject.parts)
        return Subject([Component(name, "unknown", True)], subject.parts)

    def _parts(self) -> Iterator[tuple[str, Part]]:
        decoder = self.decoder
        instance = Instance(decoder.recipe)
        steppings = list(observe_steps(instance, decoder)) if decoder.step else []
        yield from (("stepping", stepping) for stepping in steppings)
        if decoder.generate and all(stepping.is_right for stepping in steppings[:1]):
            model = LanguageModel(instance, decoder)
            for generate in decoder.generate:
                yield from observe_generation(model, generate, blames_loop=bool(steppings))
        instance.as_built.restore()  # a default value or a class's attribute outlives the instance


def decoder(
    build: Callable[[Sizes], Any],
    *,
    name: str | None = None,
    sizes: Sizes | None = None,
    settings: Callable[[Sizes], list[Override]] = lambda _: [],
    step: Call | None = None,
    empty: Callable[[Any, Sizes], object] = lambda module, s: None,
    cache_at: int | str | None = None,
    takes: str = "chunks",
    reset: Call | None = None,
    generate: Sequence[Call] = (),
    pads_left: bool = False,
) -> Callable[[Call], DecoderOffer]:
    """Decorate the whole pass, as `component` does. docs/modern.md explains the other arguments."""
    if takes not in ("tokens", "prompt", "chunks"):
        raise ValueError(f"takes={takes!r}, but should be 'tokens', 'prompt' or 'chunks'")
    if step is None and not generate:
        raise ValueError("give step=, generate=, or both")
    loops = [generate] if callable(generate) else list(generate)

    def offer(call: Call) -> DecoderOffer:
        allowed = [(call, INPUTS), (step, (*STEP_INPUTS, *INPUTS)), *((loop, ("tokens", "keep")) for loop in loops)]
        for function, inputs in allowed:
            if function and (unknown := [input_ for input_ in wanted_by(function) if input_ not in inputs]):
                raise TypeError(f"{function.__name__} asks for `{unknown[0]}`; its inputs are {', '.join(inputs)}")
        recipe = Recipe(name or call.__name__, build, call, sizes or Sizes(), settings)
        return DecoderOffer(Decoder(recipe, step, empty, cache_at, takes, reset, loops, pads_left))

    return offer


def uncached(module: nn.Module, set_up: Callable[[Any], object]) -> nn.Module:
    """For a model that runs only once a method has made its tables and its caches: with the tables alone.

    A cache is whatever takes the place of a None and holds nothing but zeros.
    """
    vacant = [(owner, name) for owner in module.modules() for name, value in vars(owner).items() if value is None]
    set_up(module)
    for owner, name in vacant:
        tensors: list[Tensor] = tensors_held(getattr(owner, name))
        if any(tensor.dim() > 2 for tensor in tensors) and not any(torch.any(t) for t in tensors if t.dim() > 2):
            setattr(owner, name, None)
    return module


def afresh(module: nn.Module, reset: Callable[[Any], object]) -> nn.Module:
    """For a model that fills its cache in every call: it now empties that first."""

    def before_a_call(called: nn.Module, _: object) -> None:
        reset(called)

    module.register_forward_pre_hook(before_a_call)
    return module


class _Ids(list[int]):
    """What a tokenizer gives. Some give the list itself, and some an object that holds it."""

    @property
    def ids(self) -> list[int]:
        return list(self)


class Numerals:
    """Stands for a tokenizer, in a loop that takes a text. Each word is the number of its token."""

    def encode(self, text: str, *_: object, return_tensors: str | None = None, **__: object) -> _Ids | Tensor:
        ids = _Ids(int(word) for word in text.split() if word.isdigit())
        return torch.tensor([ids]) if return_tensors else ids

    tokenize = encode

    def decode(self, ids: Any, *_: object, **__: object) -> str:
        return " ".join(map(str, torch.as_tensor(ids).flatten().tolist()))

    detokenize = decode

    def __getattr__(self, name: str) -> Vocabulary:
        """The id of any special token, however it is asked for."""
        if name.startswith("_"):
            raise AttributeError(name)
        return Vocabulary(0)
