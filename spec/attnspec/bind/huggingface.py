"""How a Hugging Face model is built and called. The call is the library's convention, so it is no guess."""

import ast
import inspect
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.catalogue import Definition
from attnspec.bind.global_values import GlobalValues
from attnspec.bind.search import Found, Search
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import is_named
from attnspec.bind.trials import Bench
from attnspec.huggingface.configs import SMALL
from attnspec.huggingface.models import class_of, is_as_built, is_model, is_the_librarys, saved
from attnspec.loader import LoadError
from attnspec.loader.saved_models import has_weights
from attnspec.loader.sources import shown
from attnspec.paper.cases import INPUTS, Sizes

_MOST_TO_COPY = 2_000_000  # parameters
_ONE_SEQUENCE = {"input_ids": "tokens", "attention_mask": "keep.long()"}
_TWO_SEQUENCES = {
    "input_ids": "source",
    "attention_mask": "source_keep.long()",
    "decoder_input_ids": "tokens",
    "decoder_attention_mask": "keep.long()",
}


class Source(NamedTuple):
    """A model's class, and expressions that build it."""

    cls: Any
    build: str
    sizes: Sizes = Sizes()  # that `build` gives it
    trained: str | None = None  # with its own weights, if it has any

    @property
    def is_rebuilt(self) -> bool:
        return self.sizes == SMALL


def source_of(model: object, text: str, arguments: str | None = None) -> Source:
    """For a class or an instance. `text` is an expression for it, and `arguments` are those in the target."""
    cls, small = class_of(model), f"attnspec.small({', '.join(filter(None, [text, arguments]))})"
    if not isinstance(model, nn.Module):
        return Source(cls, small, SMALL) if _are_fields(arguments) else Source(cls, f"{text}({arguments})")
    copy = f"attnspec.copied({text})"
    if _count(model) <= _MOST_TO_COPY or not is_as_built(model):
        return Source(cls, copy, trained=copy)
    return Source(cls, small, SMALL, copy)


def users_source(
    definition: Definition, instance: str | None, arguments: str | None, scope: dict[str, Any]
) -> Source | None:
    """For a model of the user's that is called as the library's are.

    A class with a config of its own and one sequence is left to the search, which also turns that config's flags.
    """
    cls = definition.value
    if not is_model(cls) or cls.main_input_name not in (takes := inspect.signature(cls.forward).parameters):
        return None
    if instance:
        return source_of(eval(instance, scope), instance) if "attention_mask" in takes else None
    if cls.config_class and (is_the_librarys(cls.config_class) or "decoder_input_ids" in takes):
        return source_of(cls, definition.text, arguments)
    return None


def source_in(folder: Path) -> Source:
    text = repr(shown(folder))
    trained = f"attnspec.pretrained({text})" if has_weights(folder) else None
    return Source(saved(folder)[0], f"attnspec.small({text})", SMALL, trained)


def _are_fields(arguments: str | None) -> bool:
    """Whether the arguments in a target are a config's fields, and not the constructor's own `config`."""
    try:
        call = ast.parse(f"f({arguments or ''})", mode="eval").body
    except SyntaxError as error:
        raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
    return isinstance(call, ast.Call) and not call.args and all(each.arg != "config" for each in call.keywords)


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def conventional_run(source: Source, scope: dict[str, Any]) -> tuple[Search, Found]:
    """A search that holds only the conventional call, and how that call went."""
    search = Search(source.cls.__name__, source.build, GlobalValues(), Bench(scope, needs_attention=True))
    search.sizes, plan = source.sizes, _plan(source.cls)
    return search, Found(plan, search.attempt(search.guess({}), plan), {})


def _plan(cls: Any) -> Plan:
    taken = [each for each in inspect.signature(cls.forward).parameters.values() if is_named(each)][1:]
    given = _TWO_SEQUENCES if any(each.name == "decoder_input_ids" for each in taken) else _ONE_SEQUENCE
    given = given | {"use_cache": "False"}
    values = {Argument("module", each.name, required=False, positional=False): given.get(each.name) for each in taken}
    sequences = {argument: value for argument, value in values.items() if value and value in INPUTS}
    return Plan(("module",), USUAL_LAYOUT, values, sequences, masks=(), spare=(), options={})
