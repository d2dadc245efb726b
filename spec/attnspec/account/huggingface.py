"""Bind a Hugging Face model. Its call is the library's convention, so nothing about it is guessed."""

import ast
import inspect
from typing import Any

from torch import nn

from attnspec.account.caches import exercise_cache
from attnspec.account.ledger import Ledger
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.components import binding_for
from attnspec.bind.failures import ADAPTER, stopped_by
from attnspec.bind.global_values import GlobalValues
from attnspec.bind.masks import Masks
from attnspec.bind.search import Found, Search
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import is_named
from attnspec.bind.trials import Bench, Guess, Trial
from attnspec.huggingface.configs import SMALL
from attnspec.huggingface.models import class_of, generates, is_as_built, is_the_librarys
from attnspec.loader import LoadError
from attnspec.paper.cases import INPUTS
from attnspec.trace.errors import Unreadable

_MOST_TO_COPY = 2_000_000  # parameters
_ONE_SEQUENCE = {"input_ids": "tokens", "attention_mask": "keep.long()"}
_TWO_SEQUENCES = {
    "input_ids": "source",
    "attention_mask": "source_keep.long()",
    "decoder_input_ids": "tokens",
    "decoder_attention_mask": "keep.long()",
}


def building(model: object, text: str, arguments: str | None = None) -> Guess:
    """How to build it, and the sizes that it then has. `text` is an expression for the class, instance or config."""
    name = class_of(model).__name__
    if not _are_fields(arguments):
        return Guess(name, f"{text}({arguments})")
    if isinstance(model, nn.Module) and (_count(model) <= _MOST_TO_COPY or not is_as_built(model)):
        return Guess(name, f"attnspec.copied({text})")
    return Guess(name, f"attnspec.small({', '.join(filter(None, [text, arguments]))})", sizes=SMALL)


def _are_fields(arguments: str | None) -> bool:
    """Whether the arguments in a target are a config's fields, and not the constructor's own `config`."""
    try:
        call = ast.parse(f"f({arguments or ''})", mode="eval").body
    except SyntaxError as error:
        raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
    return isinstance(call, ast.Call) and not call.args and all(each.arg != "config" for each in call.keywords)


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def bind_librarys(cls: Any, built: Guess, ledger: Ledger, scope: dict[str, Any]) -> None:
    """A class of the library itself. Its lines that do not run are no concern of the user's."""
    ledger.catalogue.definitions = {
        key: each for key, each in ledger.catalogue.definitions.items() if not is_the_librarys(each.value)
    }
    search, found = conventional_run(cls, built, scope)
    trial, name = found.trial, cls.__name__
    if not found.plan or not trial.run or not trial.sites:
        ledger.reported.append(_unbound(name, trial))
        return
    binding = binding_for(search, found, Masks(found.plan))
    binding.options["causal"] = generates(trial.run.module)
    ledger.reported.append(binding)
    if built.sizes == SMALL:
        ledger.notes.append(f"{name} was built again at small sizes, with random weights.")
    exercise_cache(search, binding, ledger)


def _unbound(name: str, trial: Trial) -> Unbound:
    if isinstance(trial.error, Unreadable):
        return Unbound(name, f"It ran, but {trial.error}.")
    if not trial.error:
        return Unbound(name, "It ran, but no attention was seen in it.")
    remedy = f"Give the fields of its config, as in `attnspec check 'transformers:{name}(...)'`, or {ADAPTER}"
    tried = Binding(trial.guess).assumed.removesuffix(", called as ")
    return Unbound(name, f"Built as {tried}, it {stopped_by(trial.error, remedy)}")


def conventional_run(cls: Any, built: Guess, scope: dict[str, Any]) -> tuple[Search, Found]:
    """A search that holds only the conventional call, and how that call went."""
    search = Search(cls.__name__, built.build, GlobalValues(), Bench(scope, needs_attention=True))
    search.sizes, plan = built.sizes, _plan(cls)
    return search, Found(plan, search.attempt(search.guess({}), plan), {})


def _plan(cls: Any) -> Plan:
    taken = [each for each in inspect.signature(cls.forward).parameters.values() if is_named(each)][1:]
    given = _TWO_SEQUENCES if any(each.name == "decoder_input_ids" for each in taken) else _ONE_SEQUENCE
    given = given | {"use_cache": "False"}
    values = {Argument("module", each.name, required=False, positional=False): given.get(each.name) for each in taken}
    sequences = {argument: value for argument, value in values.items() if value and value in INPUTS}
    return Plan(("module",), USUAL_LAYOUT, values, sequences, masks=(), spare=(), options={})
