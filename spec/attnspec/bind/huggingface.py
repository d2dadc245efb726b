"""How a Hugging Face model is built and called. The call is the library's convention, so it is no guess."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.catalogue import Definition
from attnspec.bind.global_values import GlobalValues
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import is_named, parameters
from attnspec.bind.trials import Bench, Trial
from attnspec.huggingface.configs import SMALL, configs_in
from attnspec.huggingface.models import class_of, is_as_built, is_model, is_the_librarys, saved
from attnspec.loader import LoadError
from attnspec.loader.saved_models import has_weights
from attnspec.loader.sources import shown
from attnspec.paper.cases import TOKENS, VECTORS, Sizes

_MOST_PARAMETERS_TO_COPY = 2_000_000
_FRAMES = 32  # enough to leave several positions after strided convolutions
_SAMPLES_PER_FRAME = 80  # for a model that takes a waveform


class ModelSource(NamedTuple):
    """A model's class, and expressions that build it."""

    cls: Any
    build: str
    sizes: Sizes = Sizes()  # the sizes that `build` gives the model
    trained: str | None = None  # an expression for the model with its own weights, if it has any

    @property
    def is_rebuilt(self) -> bool:
        return self.sizes == SMALL


def source_of(model: object, text: str, arguments: str | None = None) -> ModelSource:
    """The source for a class or an instance. `text` is an expression for it, and `arguments` are the target's."""
    cls, small = class_of(model), f"attnspec.small({', '.join(filter(None, [text, arguments]))})"
    if not isinstance(model, nn.Module):
        return ModelSource(cls, small, SMALL) if _are_fields(arguments) else ModelSource(cls, f"{text}({arguments})")
    copy = f"attnspec.copied({text})"
    if _parameter_count(model) <= _MOST_PARAMETERS_TO_COPY or not is_as_built(model):
        return ModelSource(cls, copy, trained=copy)
    return ModelSource(cls, small, SMALL, copy)


def users_source(
    definition: Definition, instance: str | None, arguments: str | None, scope: dict[str, Any]
) -> ModelSource | None:
    """The source for a model of the user's, if that is called as the library's models are.

    A class with a config of its own and one sequence is left to the search, which also tries that config's flags.
    """
    cls = definition.value
    if not is_model(cls) or cls.main_input_name not in (takes := inspect.signature(cls.forward).parameters):
        return None
    if instance:
        return source_of(eval(instance, scope), instance) if "attention_mask" in takes else None
    if cls.config_class and (is_the_librarys(cls.config_class) or "decoder_input_ids" in takes):
        return source_of(cls, definition.text, arguments)
    return None


def source_in(folder: Path) -> ModelSource:
    text = repr(shown(folder))
    trained = f"attnspec.pretrained({text})" if has_weights(folder) else None
    return ModelSource(saved(folder)[0], f"attnspec.small({text})", SMALL, trained)


def _are_fields(arguments: str | None) -> bool:
    """Whether the arguments in a target are a config's fields, and not the constructor's own `config`."""
    try:
        call = ast.parse(f"f({arguments or ''})", mode="eval").body
    except SyntaxError as error:
        raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
    return isinstance(call, ast.Call) and not call.args and all(each.arg != "config" for each in call.keywords)


def _parameter_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def conventional_run(source: ModelSource, scope: dict[str, Any]) -> tuple[Search, TriedCall]:
    """A search that holds only the conventional call, and how that call went."""
    search = Search(source.cls.__name__, source.build, GlobalValues(), Bench(scope, needs_attention=True))
    search.sizes = source.sizes
    guess = search.guess({})
    if isinstance(specimen := search.bench.build(guess), Exception):
        return search, TriedCall(None, Trial(guess, specimen), {})
    calls = []
    for plan, sizes in _calls(specimen.module):
        calls.append(TriedCall(plan, search.attempt(guess.resized(**sizes), plan), {}))
        if calls[-1].trial.rank.ran:
            break
    return search, max(calls, key=lambda tried: tried.trial.rank)


def _calls(model: Any) -> Iterator[tuple[Plan, dict[str, int]]]:
    """The calls to try, each with its input's sizes. Audio has one for each layout and length, and all else has one."""
    names = [each.name for each in parameters(model.forward) if is_named(each)]
    has_decoder, main = "decoder_input_ids" in names, model.main_input_name
    given = {"decoder_input_ids": "tokens", "decoder_attention_mask": "keep.long()", "use_cache": "False"}
    side, length = ("source_", "S") if has_decoder else ("", "L")
    if main == "pixel_values":
        yield _plan(names, given | {main: f"{side}images"}), _image_sizes(model.config)
    elif main in ("input_features", "input_values"):
        for form, width, count in _audio_forms(model.config):
            yield _plan(names, given | {main: f"{side}frames{form}"}), {"F": width, length: count}
    else:
        ids = "source" if has_decoder else "tokens"
        yield _plan(names, given | {"input_ids": ids, "attention_mask": f"{side}keep.long()"}), {}


def _image_sizes(config: Any) -> dict[str, int]:
    side = _stated(config, "image_size") or Sizes.H
    sides = side if isinstance(side, list | tuple) else (side, side)
    return {"C": _stated(config, "num_channels") or Sizes.C, "H": sides[0], "W": sides[-1]}


def _audio_forms(config: Any) -> list[tuple[str, int, int]]:
    """How the frames are laid out, how wide each is, and how many there are."""
    width = _stated(config, "num_mel_bins", "input_feat_per_channel", "feature_size")
    if not width:
        return [(".flatten(1)", _SAMPLES_PER_FRAME, _FRAMES)]
    fixed = _stated(config, "max_length") or 2 * (_stated(config, "max_source_positions") or _FRAMES)
    counts = dict.fromkeys([_FRAMES, fixed])
    return [(form, width, count) for count in counts for form in (".transpose(1, 2)", "")]


def _stated(config: Any, *fields: str) -> Any:
    """The value of the first of these fields that the config, or the config of one of its parts, has."""
    return next(filter(None, (getattr(part, field, None) for part in configs_in(config) for field in fields)), None)


def _plan(names: list[str], given: dict[str, str]) -> Plan:
    values = {Argument("module", name, required=False, positional=False): given.get(name) for name in names}
    inputs = {argument: value.partition(".")[0] for argument, value in values.items() if value}
    sequences = {argument: name for argument, name in inputs.items() if name in (*TOKENS, *VECTORS)}
    return Plan(("module",), USUAL_LAYOUT, values, sequences, masks=(), spare=(), options={})
