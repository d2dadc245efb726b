"""A model's methods for making and for emptying its caches."""

import re
from collections.abc import Iterator
from dataclasses import replace

from attnspec.bind.fillers import argument_lists, required
from attnspec.bind.search import Found, Search
from attnspec.bind.slots import Template
from attnspec.bind.trials import Bench
from attnspec.trace.source import functions_of

_STATE = r"cache|(^|_)kv|state$|past|memory|inference|decoding|generation"
_MAKES = r"^(set_?up|set|init\w*|alloc\w*|build|create|make|new|empty|enable|prepare|start|begin)(_|$)"
_EMPTIES = r"^(reset|clear)(_|$)"
_UNCACHED = re.compile(r"attnspec\.uncached\((?P<build>.*), lambda module: (?P<set_up>module\.\w+\([^()]*\))\)")


def _methods(module: object, verbs: str) -> list[str]:
    """The public ones that start with such a verb, and then name a cache or nothing."""
    own = dict.fromkeys(function.__name__ for function in functions_of(type(module)))
    starting = (name for name in own if re.search(verbs, name) and callable(getattr(type(module), name, None)))
    return [name for name in starting if re.search(_STATE, name) or name in ("reset", "setup")]


def set_up_calls(module: object) -> list[str]:
    """As expressions. Each may return a cache, or leave it in the module."""
    makers = _methods(module, _MAKES)
    makers += [name for name in _methods(module, _EMPTIES) if required(getattr(module, name))]
    return [f"module.{name}({given})" for name in makers for given in argument_lists(getattr(module, name), module)]


def reset_methods(module: object) -> list[str]:
    return [name for name in _methods(module, _EMPTIES) if not required(getattr(module, name))]


def reset_call(methods: list[str]) -> str:
    calls = [f"module.{name}()" for name in methods]
    return calls[0] if len(calls) == 1 else f"({', '.join(calls)})"


def searches_after_set_up(search: Search, found: Found | None) -> Iterator[Search]:
    """For a model that was built and did not run: the same search, on a model whose set-up method has been called."""
    if not found or not found.trial.run or found.trial.rank.readable or found.trial.is_final:
        return
    for call in set_up_calls(found.trial.run.module)[:1]:
        form = f"attnspec.uncached({{}}, lambda module: {call})"
        if isinstance(search.template, Template):
            template: Template | str = replace(search.template, form=form.format(search.template.form))
        else:
            template = form.format(search.template)
        yield Search(search.name, template, search.globals, Bench(search.bench.scope, search.bench.needs_attention))


def before_set_up(build: str) -> tuple[str, str | None]:
    """The expression that builds a model without calling its set-up method, and that call if there is one."""
    match = _UNCACHED.fullmatch(build)
    return (match["build"], match["set_up"]) if match else (build, None)
