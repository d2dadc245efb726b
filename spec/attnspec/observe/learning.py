"""Parameters and gradients: what is registered, what is used, and what can learn."""

import ast
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from attnspec.observe.specimen import Pass, members
from attnspec.observe.wiring import Wiring
from attnspec.parts.embeddings import Logits
from attnspec.parts.model import Event, Unused
from attnspec.subject import Place
from attnspec.trace.estimators import straight_through
from attnspec.trace.graph import array, is_dense
from attnspec.trace.source import assignment, early_exit, is_handed_on, is_read, methods, parsed
from attnspec.trace.tape import Node


def _weights(run: Pass) -> list[Node]:
    return [node for node in run.tape.nodes if node.op == "leaf" and node.tracked]


def has_weights(run: Pass) -> bool:
    return bool(_weights(run))


def unregistered(run: Pass, module: object) -> Iterator[Event]:
    if not isinstance(module, nn.Module):
        return
    registered = {id(parameter) for parameter in module.parameters()}
    weights = _weights(run) + [
        node for node in run.tape.nodes if isinstance(node.tensor, nn.Parameter) and node.tracked
    ]
    strays = [node for node in weights if id(node.tensor) not in registered and run.output.follows(node)]
    plain = [(owner, name, member) for owner, name, member in members(module) if name in vars(owner)]
    for node in strays:
        for owner, name, member in plain:
            if any(node.tensor is t for t in (member.parameters() if isinstance(member, nn.Module) else [member])):
                yield Event(assignment(owner, name, node.place), f"keeps `{name}` where torch does not register it")
                break
        else:
            yield Event(node.place, "makes new weights in every forward pass")


def unused(run: Pass, module: object) -> Iterator[Unused]:
    """Parameters that no path can use. One that another method, branch or file may use is left alone."""
    if not isinstance(module, nn.Module):
        return
    touched = {id(node.tensor): node for node in _weights(run)}
    useful = {key for key, node in touched.items() if any(result.follows(node) for result in run.results)}
    called = {id(call.module) for node in run.graph.live for call in node.call.chain()}
    vocabularies = {len(c.value) for node in run.tape.lookups for c in node.constants if c.real}
    for owner, name, member in members(module):
        tensors = list(member.parameters()) if isinstance(member, nn.Module) else [member]
        tensors = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        in_use = owner is module or any(id(parameter) in useful for parameter in owner.parameters())
        if not tensors or any(id(t) in useful for t in tensors) or not in_use:
            continue
        if isinstance(owner, nn.ModuleList) and not run.graph.routers and not any(id(t) in touched for t in tensors):
            peers = (peer for peer in owner if type(peer) is type(member) and id(peer) in called)
            if any(peers) and any(tensor.dim() > 1 for tensor in tensors):
                holder, attribute = next((o, n) for o, n, held in members(module) if held is owner)
                place = early_exit(holder, attribute) or assignment(holder, attribute, run.place())
                yield Unused(place, f"never runs item {name} of `{attribute}`")
        if id(owner) not in called:
            continue
        place = assignment(owner, name, Place(""))
        to_vocabulary = vocabularies & {len(t) for t in tensors if t.dim() == 2}
        if not place.file or (owner is module and to_vocabulary and not isinstance(member, nn.Embedding)):
            continue  # an output projection is often applied by the training loop
        dropped = [n for n in run.graph.live if any(c.tensor is t for c in n.constants for t in tensors)]
        sites = (c.site for n in dropped[:1] for c in n.call.chain() if c.module is member and c.site.file)
        if dropped and not _kept(owner, called_at := next(sites, dropped[0].place)):
            yield Unused(called_at, f"computes `{name}` and does not use the result")
        elif not dropped and not is_read(owner, name) and not _named_elsewhere(place.file, name):
            if _has_copy(owner, member, useful) and is_handed_on(owner, name):
                yield Unused(place, f"runs only copies of `{name}`, and keeps the original", prototype=True)
            else:
                yield Unused(place, f"never uses `{name}`")


def _has_copy(owner: nn.Module, member: object, useful: set[int]) -> bool:
    """Whether a module of the same class and shapes is in use."""
    if not isinstance(member, nn.Module):
        return False
    shapes = [parameter.shape for parameter in member.parameters()]
    peers = (list(peer.parameters()) for peer in owner.modules() if type(peer) is type(member))
    return any([p.shape for p in peer] == shapes and any(id(p) in useful for p in peer) for peer in peers)


def _kept(owner: nn.Module, place: Place) -> bool:
    """Whether the method at this line branches, stores things or returns the value, which may so have another use."""
    holding = (
        m for file, m in methods(owner) if file == place.file and m.lineno <= (place.line or 0) <= (m.end_lineno or 0)
    )
    nodes = [node for method in holding for node in ast.walk(method)]
    stores = any(isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes)
    return stores or sum(isinstance(node, ast.Return) for node in nodes) > 1 or _is_returned(nodes, place.line or 0)


def _is_returned(nodes: list[ast.AST], line: int) -> bool:
    """Whether what is computed at a line of a method goes, from name to name, into its `return`."""
    statements = (node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return))
    carriers: set[str] = set()
    for statement in sorted(statements, key=lambda statement: statement.lineno):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        written = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        reads = any(name.id in carriers for name in names if isinstance(name.ctx, ast.Load))
        carries = reads or statement.lineno <= line <= (statement.end_lineno or 0)
        if isinstance(statement, ast.Return):
            return carries
        carriers = carriers | written if carries else carriers - written
    return False


def _named_elsewhere(file: str, name: str) -> bool:
    reads = (node for node in ast.walk(parsed(file)) if isinstance(node, ast.Attribute) and node.attr == name)
    return any(getattr(node.value, "id", None) not in ("self", "nn", "torch", "F") for node in reads)


def cuts(run: Pass) -> Iterator[Event]:
    """Where leaving the autograd graph changes a gradient. Detaching the maximum in a softmax changes none."""
    suspects = [n for n in run.tape.nodes if n.real and not n.tracked and any(p.tracked for p in n.parents)]
    suspects = [node for node in suspects if run.output.follows(node)]
    meant = straight_through(run.tape.nodes, set(suspects)) if suspects else []
    suspects = [node for node in suspects if node not in meant]
    starts = _weights(run) + [node for node in run.tape.inputs.values() if node.roots]
    direction = run.graph.noise(run.output)

    def gradient(fixed: list[Node]) -> Tensor:
        given = {node: node.value.clone().requires_grad_() for node in starts}
        with torch.enable_grad():
            (output,) = run.graph.replay(given | {node: node.value for node in fixed + meant}, [run.output])
            total = (output * direction).sum() + 0 * sum(value.sum() for value in given.values())
        return torch.cat([part.flatten() for part in torch.autograd.grad(total, list(given.values()))])

    if not suspects:
        return
    whole = gradient([])
    with suppress(RuntimeError), torch.enable_grad():  # an autograd.Function brings a gradient of its own
        total = (run.output.tensor * direction).sum()
        real = torch.autograd.grad(total, [n.tensor for n in starts], retain_graph=True, materialize_grads=True)
        if (torch.cat([part.flatten() for part in real]) - whole).norm() <= 1e-3 * whole.norm():
            return
    for place in dict.fromkeys(node.place for node in suspects):
        lost = float((gradient([node for node in suspects if node.place == place]) - whole).norm() / whole.norm())
        if lost > 1e-3:
            yield Event(place, f"{lost:.0%}")


def fails_backward(results: list[Tensor]) -> bool:
    try:
        torch.autograd.backward([result.sum() for result in results if result.requires_grad])
    except RuntimeError:
        return True
    return False


def backward_error(run: Pass) -> Event | None:
    try:
        torch.autograd.backward([node.tensor.sum() for node in run.results if node.tracked])
    except RuntimeError as error:
        written = [node for node in run.tape.written if node.roots and str(list(node.shape)) in str(error)]
        if "inplace operation" in str(error) and (written := written or run.tape.written):
            return Event(written[0].place, str(error).partition(":")[0])
    return None


def observe_logits(wiring: Wiring) -> Logits | None:
    """The map from a stack's output back to the vocabulary."""
    run = wiring.run
    tables = [leaf for node in run.tape.lookups for leaf in _weights(run) if node.follows(leaf)]
    heads = [n for n in run.graph.live if is_dense(n) and n not in wiring.taken and run.output.follows(n)]
    if not (tables and heads and wiring.stacks and any(len(table.value) in heads[-1].shape for table in tables)):
        return None
    head = heads[-1]
    matrices = [leaf for leaf in _weights(run) if len(leaf.shape) == 2 and any(c.follows(leaf) for c in head.constants)]
    way = run.graph.between([wiring.stacks[-1][-1][-1].result], [run.output])
    scalings = [n for n in way if n.op in ("mul", "div") and n not in wiring.taken and len(n.live_parents) == 1]
    softmaxes = [node for node in way if node.op in ("softmax", "exp", "div")]
    return Logits(
        place=head.place,
        matrices=len({leaf.tensor.data_ptr() for leaf in tables + matrices}),
        scaled_at=scalings[0].place if scalings else None,
        values=array(run.output.value),
        last_place=(softmaxes or [run.output])[0].place,
    )
