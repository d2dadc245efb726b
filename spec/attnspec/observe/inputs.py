"""Which sequences an attention's Q, K and V read, and which they should."""

from dataclasses import dataclass

from torch import nn

from attnspec.observe.sites import Site
from attnspec.parts.attention import Role
from attnspec.subject import Place
from attnspec.trace.graph import on_source_side
from attnspec.trace.tape import Node, tensors_in
from attnspec.trace.vocabulary import NORMS, PRODUCTS, REDUCTIONS


@dataclass
class Inputs:
    """What Q, K and V read, in that order. Each sequence has a name, such as "memory 2"."""

    reads: list[str]
    should_read: list[str]
    right: list[Node]  # the sequences that they should read
    passed_at: Place | None = None  # the attention's call, if it reads just what that call hands over
    norms_only_queries: bool = False  # Q reads a norm of what K and V read


def observe_inputs(site: Site, role: Role) -> Inputs:
    given: list[str] = [name for name in ("x", "q", "memory", "k", "values", "v") if name in site.graph.tape.inputs]
    if role == "alone" and len(given) > 1:
        return _of_a_lone_attention(site, wanted=[given[0], given[1], given[-1]])

    names = _Names(site)
    reads = [names.of(stem) for stem in site.stems.nodes]
    arguments = [names.of(node) for node in _passed_sequences(site)]
    if len(arguments) < 3 or not _has_no_other_softmax(site):  # then they need not be its q, k and v
        arguments = []
    memories = [name for name in (*reads[1:], *arguments) if name.startswith("memory")]
    without_a_memory = reads[1] if role == "stack" and site.keys_are_stack_input else reads[0]
    keys = memories[0] if memories else without_a_memory
    passed_at = site.call.owner().made_at if sorted(arguments) == sorted(reads) else None
    wanted = [names.of(names.own), keys, keys]
    right = [next(node for node in names.distinct if names.of(node) == name) for name in wanted]
    return Inputs(reads, wanted, right, passed_at, reads[1] == reads[2] != reads[0] and _is_a_norm_of_the_keys(site))


def _of_a_lone_attention(site: Site, wanted: list[str]) -> Inputs:
    """An attention that is called on several sequences should read them in the order of its call."""
    right = [site.graph.tape.inputs[name] for name in wanted]
    return Inputs([min(feed.source.roots) for feed in site.feeds], wanted, right)


def _is_a_norm_of_the_keys(site: Site) -> bool:
    queries, keys, _ = site.stems.nodes
    steps = site.graph.between([keys], [queries])
    return any(node.op in NORMS | REDUCTIONS for node in steps) and not any(node.op in PRODUCTS for node in steps)


def takes_three(site: Site) -> bool:
    """Whether its module is handed three sequences, and uses every matrix that it has."""
    module = site.call.owner().module
    matrices = [weight for weight in module.parameters() if weight.dim() > 1] if isinstance(module, nn.Module) else []
    return len(_passed(site)) > 2 and all(map(site.graph.tape.known, matrices))


class _Names:
    """Gives equal sequences one name. A sequence from the other side than the queries' own is called a memory."""

    def __init__(self, site: Site) -> None:
        self.graph = site.graph
        self.distinct: list[Node] = []
        sources = site.stems.nodes
        targets = [source for source in sources if not on_source_side(source)]
        self.own = targets[0] if len(targets) == 1 else sources[0]  # the memory may be passed as Q by mistake

    def of(self, node: Node) -> str:
        if not any(self._is_same(node, other) for other in self.distinct):
            self.distinct.append(node)
        number = next(i for i, other in enumerate(self.distinct, 1) if self._is_same(node, other))
        return f"{'sequence' if on_source_side(node) == on_source_side(self.own) else 'memory'} {number}"

    def _is_same(self, a: Node, b: Node) -> bool:
        """Q, K and V may each have a norm of their own."""
        both_normed = {a.op, b.op} <= {"layer_norm", "rms_norm"}
        return self.graph.equal(a, b) or (both_normed and self.graph.equal(a.live_parents[0], b.live_parents[0]))


def _passed(site: Site) -> list[Node]:
    """The live values among its module's arguments."""
    known = map(site.graph.tape.known, tensors_in(list(site.call.owner().arguments.values())))
    return [values[0] for values in known if values and values[0].roots]


def _passed_sequences(site: Site) -> list[Node]:
    return [node for node in _passed(site) if site.graph.axes(node)]


def _has_no_other_softmax(site: Site) -> bool:
    softmaxes = [node for node in site.graph.live if node.op == "softmax" and site.call.owner() in node.call.chain()]
    return len(softmaxes) <= len(site.mixes)
