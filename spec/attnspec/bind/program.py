"""Bind a whole program: the largest components first, since they show how the smaller ones are used."""

import ast
import re
from collections.abc import Iterator
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

import attnspec
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.components import bindings, is_certain_crash, why_not
from attnspec.bind.constructors import constructor, with_arguments
from attnspec.bind.functions import bind_builder, bind_table
from attnspec.bind.script import Binding, Unbound, adapter_file, named
from attnspec.bind.search import Found, Search
from attnspec.bind.surroundings import surroundings
from attnspec.bind.trials import Bench, Exhausted, Guess
from attnspec.loader import LoadError, Program, path_of
from attnspec.observe.frames import GENERATED
from attnspec.observe.graph import Unreadable, is_dense
from attnspec.observe.inventory import inventory
from attnspec.observe.wiring import Wiring
from attnspec.subject import Offer

_BUSY = (
    r"\.backward\(|\.step\(|\bopen\(|\.fit\(|DataLoader|load_dataset|download|from_pretrained|input\(|\.save\(|plt\."
)
_MASK_NAME = r"(?i)mask|subsequent|causal|peak|look_?ahead"
_NETWORK_NAME = r"(?i)feed|ffn?\b|^ff|position"


class Binder:
    def __init__(self, program: Program) -> None:
        self.program, self.catalogue = program, Catalogue(program)
        self.scope: dict[str, Any] = {
            "torch": torch,
            "attnspec": attnspec,
            "SimpleNamespace": SimpleNamespace,
            "defaultdict": defaultdict,
        }
        self.scope |= self.catalogue.aliases
        self.bindings: list[Binding | Unbound] = []
        self.covered: set[int] = set()  # the ids of classes and functions that a binding runs
        self.inner: dict[Definition, str] = {}  # parts that are worth a run of their own too, with their kinds

    def offers(self) -> Iterator[Offer]:
        for name, binding in named(self.bindings).items():
            exec(compile(binding.text(name), GENERATED, "exec"), self.scope)
            self.scope[name].assumed = binding.assumed
            yield self.scope[name]

    def adapter(self) -> str:
        return adapter_file(self.bindings, {alias: path_of(module) for alias, module in self.catalogue.aliases.items()})

    def bind_all(self) -> "Binder":
        program, catalogue = self.program, self.catalogue
        if program.name:
            for entry in program.entries:
                value = reduce(getattr, program.name.split("."), entry)
                self.bind_value(program.name, value, f"{catalogue.alias_of(vars(entry))}.{program.name}")
            return self
        asked = sorted(catalogue.asked(), key=lambda definition: -len(definition.reach))
        for definition in [d for d in asked if _is_factory(d)] + [d for d in asked if not _is_factory(d)]:
            if id(definition.value) not in self.covered:
                self._bind(definition)
        # What could not be run whole, or has no `forward`, is still checked in its parts.
        for definition in asked:
            if definition.is_module and id(definition.value) not in self.covered and definition.looks_like_a_part:
                for part in (d for d in definition.refers_to if d.is_module and d not in asked):
                    asked.append(part)
                    if id(part.value) not in self.covered:
                        self._bind(part)
        self._bind_inner()
        self._bind_builders(asked)
        # A class that could not be bound alone may have been run inside another since.
        done = {d.name for d in catalogue.definitions.values() if id(d.value) in self.covered}
        self.bindings = [
            b
            for b in self.bindings
            if not (isinstance(b, Unbound) and b.name in done and "`attnspec bind`" not in b.reason)
        ]
        self.bindings += [
            Unbound(name, f"It could not be defined: {reason}") for name, reason in program.broken.items()
        ]
        return self

    def bind_value(self, name: str, value: object, text: str) -> None:
        """One class, function or instance that the user has named."""
        if isinstance(value, type | FunctionType):
            self._bind(self.catalogue.add(name, value, text), named_by_user=True)
        else:
            definition = self.catalogue.add(type(value).__name__, type(value), f"type({text})")
            self._bind(definition, named_by_user=True, build=f"attnspec.copied({text})")
        self._bind_inner()

    def _search(self, definition: Definition, build: str | None = None, arguments: str | None = None) -> Search:
        around, attends = surroundings(definition), definition.has_attention
        if build or not (definition.is_class or _is_factory(definition) or arguments is not None):
            around.helpful = [] if build else around.helpful
            return Search(definition.name, build or definition.text, around, Bench(self.scope, attends))
        template = constructor(definition)
        try:
            around.values = (with_arguments(template, definition, arguments) if arguments else {}) | around.values
        except SyntaxError as error:
            raise LoadError(f"the arguments ({arguments}) are not Python: {error.msg}.") from error
        return Search(definition.name, template, around, Bench(self.scope, attends))

    def _bind(self, definition: Definition, named_by_user: bool = False, build: str | None = None) -> None:
        """A stumble over one definition costs only that one."""
        try:
            self._find(definition, named_by_user, build)
        except LoadError:
            raise
        except Exception as error:
            if definition.looks_like_a_part or named_by_user:
                self.bindings.append(Unbound(definition.name, f"Binding stopped with {error!r}. Write an adapter."))

    def _find(self, definition: Definition, named_by_user: bool, build: str | None) -> None:
        factory, likely = _is_factory(definition), definition.looks_like_a_part or named_by_user
        if not (named_by_user or factory or _is_candidate(definition)):
            return
        search = self._search(definition, build, self.program.arguments if named_by_user else None)
        if not definition.is_class and not factory and not definition.has_attention and definition.has_sinusoids:
            found = None
        else:
            found = search.run(thorough=likely or factory)
        with suppress(Exhausted):
            search.bench.left = (
                max(search.bench.left, 400) if found and found.trial.sites is not None else search.bench.left
            )
            if found and found.trial.sites is not None and self._accept(search, found, definition):
                return
            if self._bind_table(search, definition):
                return
        if factory and not named_by_user:
            return
        if found and found.trial.sites is None and likely and is_certain_crash(search, found):
            guess = found.trial.guess
            self.bindings.append(
                Binding(
                    guess
                    if guess.body
                    else Guess(guess.name, guess.build, ("return module",), guess.sizes, guess.settings),
                    options={"certain": True},
                )
            )
        elif likely and not (
            found
            and found.trial.sites == []
            and not named_by_user
            and not any(d.has_attention for d in definition.reach)
        ):
            ran = found and found.trial.sites is not None
            reason = "It ran, but no part of a Transformer was seen in it." if ran else why_not(found, definition.name)
            self.bindings.append(Unbound(definition.name, reason))

    def _accept(self, search: Search, found: Found, definition: Definition) -> bool:
        """Whether what ran is a Transformer's part, and not some other network."""
        run = found.trial.run
        assert run
        try:
            wiring = Wiring(run, None)
            kinds = {component.name: component.kind for component in inventory(wiring, definition.name)}
        except Unreadable:
            return False
        if not run.sites and not _is_small_part(wiring, definition, found.trial.guess):
            return False
        built = search.bench.specimen(found.trial.guess).module
        name = type(built).__name__ if isinstance(built, nn.Module) else definition.name
        owner = self.catalogue.definitions.get(id(type(built)), definition)
        if owner is not definition and id(owner.value) in self.covered:
            return True  # a second factory for the same class
        made = list(bindings(search, found, owner))
        self.bindings += [replace(b, guess=replace(b.guess, name=name)) if isinstance(b, Binding) else b for b in made]

        ran = {type(call.module) for node in run.tape.nodes for call in node.call.chain()} | {type(built)}
        classes = [
            d
            for d in self.catalogue.definitions.values()
            if d.is_class and any(issubclass(cls, d.value) for cls in ran)
        ]
        helpers = [other for d in (definition, *classes) for other in d.reach if not other.is_class]
        self.covered |= {id(d.value) for d in (definition, *classes, *helpers)}
        outermost = {type(site.call.owner().module) for site in run.sites}
        for inner in classes:
            kind = kinds.get(inner.name)
            if inner is not owner and (
                kind == "positions" or (inner.value in outermost and kind in ("multi-head", "attention"))
            ):
                self.inner.setdefault(inner, kind or "")
        return True

    def _bind_table(self, search: Search, definition: Definition) -> bool:
        learned = definition.is_module and re.search("(?i)pos", definition.name)
        if not (learned or any(d.has_sinusoids for d in definition.reach)) or any(
            d.has_attention for d in definition.reach
        ):
            return False
        if re.search("(?i)rot|rope|freq|time|step", definition.name):
            return False
        search.bench.left = 100
        guess = search.guess({})
        function, skip = (definition.value.forward, 1) if definition.is_module else (definition.value, 0)
        binding = bind_table(function if not definition.is_module else _Unbound(function), guess, search.bench, skip)
        if binding:
            self.bindings.append(binding)
            self.covered |= {id(d.value) for d in definition.reach}
        return bool(binding)

    def _bind_inner(self) -> None:
        """A model uses its attention in one way only: with k the same as v, and perhaps never with a mask."""
        for definition, kind in self.inner.items():
            search = self._search(definition)
            search.bench.left = 250
            found = search.run(thorough=kind != "positions")
            if found and found.trial.sites is not None and bool(found.trial.sites) == (kind != "positions"):
                search.bench.left = 400
                with suppress(Exception):
                    for binding in bindings(search, found, definition):
                        if isinstance(binding, Binding):
                            binding.options |= {"partial": True, "causal": False}
                            self.bindings.append(binding)
        self.inner = {}

    def _bind_builders(self, asked: list[Definition]) -> None:
        bound = [b for b in self.bindings if isinstance(b, Binding)]
        outer = [remark for b in bound if not b.options.get("partial") for remark in b.remarks]
        polarities = {"keeps" in remark for remark in outer if re.search("keeps|hides", remark)}
        for definition in asked:
            owner = next((b.guess for b in bound if b.guess.name == definition.name), None)
            if (
                not definition.is_class
                and id(definition.value) not in self.covered
                and _is_builder(definition.name, definition.source)
            ):
                guess, callee = (
                    Guess(definition.name, definition.text, settings=tuple(surroundings(definition).needed)),
                    "module",
                )
                with suppress(Exhausted):
                    self.bindings += bind_builder(
                        definition.value, guess, callee, Bench(self.scope), self.catalogue, polarities
                    )
            for function, tree in (
                zip(definition.functions, definition.trees, strict=False) if owner and definition.is_class else ()
            ):
                name = function.__name__
                if (
                    owner
                    and name == tree.name
                    and _is_builder(name, ast.unparse(tree))
                    and f".{name}(" not in definition.source
                ):
                    guess = Guess(f"{definition.name}.{name}", owner.build, (), owner.sizes, owner.settings)
                    static = isinstance(vars(definition.value).get(name), staticmethod)
                    guess = Guess(guess.name, f"{definition.text}.{name}") if static else guess
                    with suppress(Exhausted):
                        self.bindings += bind_builder(
                            function,
                            guess,
                            "module" if static else f"module.{name}",
                            Bench(self.scope),
                            self.catalogue,
                            polarities,
                        )


class _Unbound:
    """A module's `forward`, as something other than a plain function."""

    def __init__(self, function: FunctionType) -> None:
        self.__wrapped__ = function

    def __call__(self) -> None: ...


def _is_builder(name: str, source: str) -> bool:
    return bool(re.search(_MASK_NAME, name)) and not re.search(rf"{_BUSY}|rand|softmax", source)


def _is_factory(definition: Definition) -> bool:
    """A function that makes one of the program's attention-holding modules, returns it, and does no other work."""
    if definition.is_class or not definition.trees or re.search(_BUSY, definition.source):
        return False
    made = {d.name for d in definition.refers_to if d.is_module}
    if not any(other.has_attention for other in definition.reach[1:]):
        return False

    def makes(node: ast.AST | None) -> bool:
        return any(getattr(n, "id", getattr(n, "attr", None)) in made for n in (ast.walk(node) if node else ()))

    nodes = list(ast.walk(definition.trees[0]))
    held = {
        t.id
        for n in nodes
        if isinstance(n, ast.Assign) and makes(n.value)
        for t in n.targets
        if isinstance(t, ast.Name)
    }
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    used = any(isinstance(node, ast.Call) and getattr(node.func, "id", None) in held for node in nodes)
    whole = [r for r in returned if not isinstance(r, ast.Tuple)]
    return not used and any(makes(r) or any(getattr(n, "id", None) in held for n in ast.walk(r)) for r in whole if r)


def _is_candidate(definition: Definition) -> bool:
    source = definition.source
    if not definition.is_class:
        return (definition.has_attention or definition.has_sinusoids) and not re.search(_BUSY, source)
    callable_ = any(f.__name__ in ("forward", "__call__", "decode") for f in definition.functions)
    if not definition.is_module:
        return callable_ and definition.has_attention and not re.search(_BUSY, source)
    callable_ |= definition.value.forward is not nn.Module.forward or all(
        f"self.{half} =" in source for half in ("encoder", "decoder")
    )
    if re.search(r"nn\.(LSTM|GRU|RNN)", "".join(other.source for other in definition.reach)):
        return False
    small = (
        re.search(r"(?s)Linear.*Linear|Conv1d.*Conv1d|\.(mean|var|std)\(|Embedding|\bsin\(", source)
        or not definition.functions
    )
    return bool((callable_ or definition.has_attention) and (definition.looks_like_a_part or small))


def _is_small_part(wiring: Wiring, definition: Definition, guess: Guess) -> bool:
    """With no attention to go by, it must be one feed-forward, one norm or the embeddings, and nothing more."""
    stray = [node for node in wiring.graph.live if is_dense(node) and node not in wiring.taken]
    if stray or len(wiring.networks) > 1:
        return False
    if wiring.networks:  # any perceptron has this form if it is given one width for its input and its output
        one_width = guess.build.count("s.d_model") <= 1 and "s.d_ff" in guess.build
        return (
            bool(re.search(_NETWORK_NAME, definition.name))
            or one_width
            or (definition.name == "MLP" and "s.d_model" in guess.build and guess.build.count("s.d_model") == 1)
        )
    if wiring.run.tape.lookups or not wiring.norms:
        return bool(re.search("(?i)emb|pos|enc|input", definition.name)) or definition.has_sinusoids
    return len(wiring.norms) == 1 and (wiring.norms[0].key.op != "batch_norm" or "layer" in definition.name.lower())
