"""Enter a model of Hugging Face's own library in the ledger."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from attnspec.account.decoders import bind_decoder
from attnspec.account.ledger import Ledger
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.failures import ADAPTER_HINT, stopped_by
from attnspec.bind.huggingface import ModelSource, conventional_run
from attnspec.bind.masks import Masks
from attnspec.bind.trials import Trial
from attnspec.bind.uses import binding_for
from attnspec.huggingface.models import generates, is_model, is_the_librarys
from attnspec.observe.specimen import Pass
from attnspec.trace.errors import Unreadable


def bind_librarys(source: ModelSource, ledger: Ledger, scope: dict[str, Any]) -> None:
    """The library's lines that do not run are no concern of the user's, so its definitions leave the account."""
    catalogue = ledger.catalogue
    catalogue.definitions = {
        key: each for key, each in catalogue.definitions.items() if not is_the_librarys(each.value)
    }
    if source.is_rebuilt:
        ledger.notes.append(f"{source.cls.__name__} was built at small sizes, with random weights.")
    _bind(source, ledger, scope)


def _bind(source: ModelSource, ledger: Ledger, scope: dict[str, Any]) -> None:
    search, found = conventional_run(source, scope)
    run = found.trial.run
    if found.plan and run and found.trial.sites:
        binding = binding_for(search, found, Masks(found.plan))
        binding.options["causal"], binding.trained = generates(run.module), source.trained
        ledger.reported.append(binding)
        bind_decoder(search, binding, ledger)
    else:
        ledger.reported.append(_unbound(search.name, found.trial))
    for path, tower in _towers_left_out(run) if run else ():
        ledger.notes.append(f"`{path}` was run by itself. How {search.name} joins it to the rest was not checked.")
        _bind(ModelSource(type(tower), f"{source.build}.get_submodule({path!r})", source.sizes), ledger, scope)


def _towers_left_out(run: Pass) -> Iterator[tuple[str, nn.Module]]:
    """The models inside it that have a config of their own, such as an image encoder, and were not run to the end."""
    ran = set() if run.error else {call.module for call in run.tape.stack.calls}
    taken: set[nn.Module] = set()
    for path, module in run.module.named_modules():
        is_tower = is_model(module) and type(module.config) is not type(run.module.config)
        if is_tower and module not in taken and ran.isdisjoint(module.modules()):
            taken.update(module.modules())
            yield path, module


def _unbound(name: str, trial: Trial) -> Unbound:
    if isinstance(trial.error, Unreadable):
        return Unbound(name, f"It ran, but {trial.error}.")
    if not trial.error:
        return Unbound(name, "It ran, but no attention was seen in it.")
    remedy = f"Give the fields of its config, as in `attnspec check 'transformers:{name}(...)'`, or {ADAPTER_HINT}"
    tried = Binding(trial.guess).assumed.removesuffix(", called as ")
    return Unbound(name, f"Built as {tried}, it {stopped_by(trial.error, remedy)}")
