"""Which weights a module has registered, and what its forward pass does with each."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

from torch import Tensor, nn

from attnspec.observe.members import members
from attnspec.observe.replacing import output_moves
from attnspec.observe.specimen import Pass
from attnspec.observe.state import is_left_by_a_call
from attnspec.parts.model import Member, Weight
from attnspec.subject import Place
from attnspec.trace.frames import is_users
from attnspec.trace.source import assignment, early_exit, is_handed_on, is_read, methods
from attnspec.trace.syntax import parsed
from attnspec.trace.tape import Node


def weights_read(run: Pass) -> list[Node]:
    """The tensors that come from outside the pass and take gradients."""
    return [node for node in run.tape.nodes if node.op == "leaf" and node.tracked]


def vocabulary_sizes(run: Pass) -> set[int]:
    """The number of rows in each table in which tokens are looked up."""
    return {len(table.value) for node in run.tape.lookups for table in node.constants if table.real and not table.ids}


def _tensors_of(member: nn.Module | Tensor) -> list[Tensor]:
    return list(member.parameters()) if isinstance(member, nn.Module) else [member]


def observe_weights(run: Pass) -> list[Weight]:
    if not isinstance(run.module, nn.Module):
        return []
    registered = {id(parameter) for parameter in run.module.parameters()}
    nodes = [node for node in run.tape.nodes if node.op == "leaf" or isinstance(node.tensor, nn.Parameter)]
    return [
        _weight(run, node, is_registered=id(node.tensor) in registered)
        for node in nodes
        if node.tracked and run.output.follows(node) and not is_left_by_a_call(node, run)
    ]


def _weight(run: Pass, node: Node, is_registered: bool) -> Weight:
    weight = Weight(node.place, is_registered, node.value.numel(), partial(_moved_by_changing, run, node))
    for owner, name, member in () if is_registered else members(run.module):
        if name in vars(owner) and any(node.tensor is tensor for tensor in _tensors_of(member)):
            return replace(weight, place=assignment(owner, name, node.place), kept_in=name)
    return weight


def _moved_by_changing(run: Pass, weight: Node) -> float:
    return output_moves(run, {weight: weight.value + 0.1 * run.graph.noise(weight)})


class Usage:
    """What one pass does with the members of its module."""

    def __init__(self, run: Pass) -> None:
        self.run = run
        weights = weights_read(run)
        # Sets of the ids of tensors, and of modules.
        self.read = {id(node.tensor) for node in weights}
        self.used = {id(node.tensor) for node in weights if any(result.follows(node) for result in run.results)}
        self.called = {id(call.module) for node in run.graph.live for call in node.call.chain()}

    def members(self) -> Iterator[Member]:
        """Each member with how it is used.

        One that another method, branch or file may use is left out, and so is the inside of an unused one.
        """
        for owner, name, member in members(self.run.module):
            parameters = [t for t in _tensors_of(member) if isinstance(t, nn.Parameter) and t.requires_grad]
            if self._is_used(member):
                yield Member(Place(type(owner).__name__), name, "used")
            elif parameters and (owner is self.run.module or self._is_used(owner)):
                found = self._skipped(owner, name, member) or self._idle(owner, name, member)
                if found:
                    yield replace(found, count=sum(parameter.numel() for parameter in parameters))

    def _is_used(self, member: nn.Module | Tensor) -> bool:
        return any(id(tensor) in self.used for tensor in _tensors_of(member))

    def _skipped(self, owner: nn.Module, index: str, item: nn.Module | Tensor) -> Member | None:
        """A layer in a list that never runs, though others of its class do. A router may skip an expert."""
        if not isinstance(owner, nn.ModuleList) or self.run.graph.routers:
            return None
        tensors = _tensors_of(item)
        others_run = any(type(other) is type(item) and id(other) in self.called for other in owner)
        if not others_run or any(id(t) in self.read for t in tensors) or all(t.dim() < 2 for t in tensors):
            return None
        holder, name = next((holder, name) for holder, name, held in members(self.run.module) if held is owner)
        place = early_exit(holder, name) or assignment(holder, name, self.run.place())
        return Member(place, f"{name}[{index}]", "skipped")

    def _idle(self, owner: nn.Module, name: str, member: nn.Module | Tensor) -> Member | None:
        """An attribute, of a module that runs, that has no part in the output."""
        if id(owner) not in self.called or self._is_output_projection(owner, member):
            return None
        set_at = assignment(owner, name, Place(""))
        if not set_at.file:
            return None
        if run_at := self._run_at(member):
            return None if _may_keep_result(owner, run_at) else Member(run_at, name, "discarded")
        if is_read(owner, name) or any(_is_read_from_outside(f, name) for f in self._files(owner, set_at.file)):
            return None
        is_copied = self._has_used_twin(owner, member) and is_handed_on(owner, name)
        return Member(set_at, name, "copied" if is_copied else "unread")

    def _files(self, owner: nn.Module, own: str) -> set[str]:
        """The files that may read a module's members. For the outermost module, that is any file of the user's."""
        return {own, *_files_loaded_with(type(owner))} if owner is self.run.module else {own}

    def _is_output_projection(self, owner: nn.Module, member: nn.Module | Tensor) -> bool:
        """Whether a member maps to the vocabulary. The training loop often applies that map itself."""
        parts = member.modules() if isinstance(member, nn.Module) else ()
        if owner is not self.run.module or any(isinstance(part, nn.Embedding) for part in parts):
            return False
        vocabularies = vocabulary_sizes(self.run)
        return any(tensor.dim() == 2 and len(tensor) in vocabularies for tensor in _tensors_of(member))

    def _run_at(self, member: nn.Module | Tensor) -> Place | None:
        """The line that first calls a member, or computes with it."""
        own = {id(tensor) for tensor in _tensors_of(member)}
        for node in self.run.graph.live:
            if any(id(constant.tensor) in own for constant in node.constants):
                calls = (call for call in node.call.chain() if call.module is member and call.made_at.file)
                return next((call.made_at for call in calls), node.place)
        return None

    def _has_used_twin(self, owner: nn.Module, member: nn.Module | Tensor) -> bool:
        """Whether a module of the same class and shapes is in use."""
        shapes = [tensor.shape for tensor in _tensors_of(member)]
        peers = (peer for peer in owner.modules() if type(peer) is type(member) and self._is_used(peer))
        return any([parameter.shape for parameter in peer.parameters()] == shapes for peer in peers)


def _files_loaded_with(cls: type) -> Iterator[str]:
    """The user's files. A target's modules have builtins of the loader's, which tells them from those of a session."""
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    own_builtins = modules.get(cls.__module__, {}).get("__builtins__")
    for module in modules.values():
        is_alike = not isinstance(own_builtins, dict) or type(module.get("__builtins__")) is type(own_builtins)
        if is_alike and (file := module.get("__file__")) and "site-packages" not in file and is_users(file):
            yield file


def _may_keep_result(owner: nn.Module, place: Place) -> bool:
    """Whether the method at this line stores things, has several exits, or returns what the line computes."""
    line = place.line or 0
    around = (method for file, method in methods(owner) if file == place.file and _covers(method, line))
    nodes = [node for method in around for node in ast.walk(method)]
    stores = any(isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes)
    return stores or sum(isinstance(node, ast.Return) for node in nodes) > 1 or _is_returned(nodes, line)


def _covers(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _is_returned(nodes: list[ast.AST], line: int) -> bool:
    """Whether what is computed at a line of a method goes, from variable to variable, into its `return`."""
    statements = (node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return))
    holders: set[str] = set()
    for statement in sorted(statements, key=lambda statement: statement.lineno):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        written = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        has_result = bool(read & holders) or _covers(statement, line)
        if isinstance(statement, ast.Return):
            return has_result
        holders = holders | written if has_result else holders - written
    return False


def _is_read_from_outside(file: str, name: str) -> bool:
    """Whether the file has something like `model.name`."""
    reads = (node for node in ast.walk(parsed(file)) if isinstance(node, ast.Attribute) and node.attr == name)
    return any(getattr(node.value, "id", None) not in ("self", "nn", "torch", "F") for node in reads)
