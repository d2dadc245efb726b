"""A model's methods for making and for emptying its caches."""

import re
from dataclasses import replace
from typing import NamedTuple

from attnspec.bind import names
from attnspec.bind.constructor_search import run_search
from attnspec.bind.method_arguments import argument_lists, required
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.slots import Template
from attnspec.bind.trials import Bench, Guess
from attnspec.observe.specimen import UnrecordedCall
from attnspec.paper.tolerance import same
from attnspec.trace.graph import array
from attnspec.trace.source import functions_of

_STATE = r"cache|(^|_)kv|state$|past|memory|inference|decoding|generation"
_MAKES = r"^(set_?up|set|init\w*|alloc\w*|build|create|make|new|empty|enable|prepare|start|begin)(_|$)"
_EMPTIES = r"^(reset|clear)(_|$)"
_PREPARED = re.compile(r"attnspec\.(?P<how>uncached|afresh)\((?P<build>.*), lambda module: (?P<call>.*)\)")


def _methods(module: object, verbs: str) -> list[str]:
    """The names of the public methods that start with one of these verbs, and then name a cache or nothing."""
    own = dict.fromkeys(function.__name__ for function in functions_of(type(module)))
    starting = (name for name in own if re.search(verbs, name) and callable(getattr(type(module), name, None)))
    return [name for name in starting if re.search(_STATE, name) or name in ("reset", "setup")]


def set_up_calls(module: object) -> list[str]:
    """Expressions for the calls that may make a cache. Each may return the cache, or leave it in the module."""
    makers = _methods(module, _MAKES)
    makers += [name for name in _methods(module, _EMPTIES) if required(getattr(module, name))]
    return [f"module.{name}({given})" for name in makers for given in argument_lists(getattr(module, name), module)]


def reset_methods(module: object) -> list[str]:
    return [name for name in _methods(module, _EMPTIES) if not required(getattr(module, name))]


def reset_call(methods: list[str]) -> str:
    calls = [f"module.{name}()" for name in methods]
    return calls[0] if len(calls) == 1 else f"({', '.join(calls)})"


def prepared(search: Search, tried: TriedCall | None, thorough: bool) -> tuple[Search, TriedCall | None]:
    """Search again if the model runs only after its set-up method, or fills a cache in every call."""
    form = _preparation(search, tried) if tried else None
    if not form:
        return search, tried
    if isinstance(search.template, Template):
        template: Template | str = replace(search.template, form=form.format(search.template.form))
    else:
        template = form.format(search.template)
    other = Search(search.name, template, search.globals, Bench(search.bench.scope, search.bench.needs_attention))
    after = run_search(other, thorough)
    return (other, after) if after and after.trial.rank.readable else (search, tried)


def _preparation(search: Search, tried: TriedCall) -> str | None:
    """The expression that wraps the constructor to set up or reset the cache, or None if neither is needed."""
    trial = tried.trial
    if not trial.run or trial.is_final:
        return None
    if not trial.rank.readable and (set_ups := set_up_calls(trial.run.module)):
        return f"attnspec.uncached({{}}, lambda module: {set_ups[0]})"
    resets = reset_methods(trial.run.module)
    if any(map(names.is_about_a_cache, resets)) and not (trial.rank.readable and _repeats(search, trial.guess)):
        return f"attnspec.afresh({{}}, lambda module: {reset_call(resets)})"
    return None


def _repeats(search: Search, guess: Guess) -> bool:
    """Whether two calls in a row give the same results."""
    specimen, call = search.bench.specimen(guess), search.bench.call(guess)
    first, second = (UnrecordedCall(specimen, call).results for _ in range(2))
    return bool(first and second) and all(same(array(a), array(b)) for a, b in zip(first, second, strict=False))


class Build(NamedTuple):
    """An expression that builds a model, with any preparation taken off it."""

    plain: str
    set_up: str | None = None  # the call without which it does not run
    always_caches: bool = False


def unprepared(build: str) -> Build:
    match = _PREPARED.fullmatch(build)
    if not match:
        return Build(build)
    return Build(match["build"], match["call"]) if match["how"] == "uncached" else Build(match["build"], None, True)
