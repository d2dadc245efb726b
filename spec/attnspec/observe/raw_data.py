"""Inputs that are raw data, such as a series or coordinates, and the steps that prepare them for their embedding."""

from attnspec.observe.specimen import Pass
from attnspec.trace.graph import is_dense, is_spatial, upstream
from attnspec.trace.tape import Node


def _is_a_learned_map(node: Node) -> bool:
    return is_dense(node) or (is_spatial(node) and any(constant.learned for constant in node.constants))


def data_inputs(run: Pass) -> list[Node]:
    """The inputs that the attentions read only through a learned map. A layer's input also reaches them directly."""
    sources = [source for site in run.sites for source in site.sources]
    direct = upstream(sources, _is_a_learned_map)
    inputs = (node for node in run.tape.inputs.values() if node.roots and node not in direct)
    return [node for node in inputs if any(source.follows(node) for source in sources)]


def preparation(run: Pass) -> set[Node]:
    """The data, and all that is computed from it with no map and no weight that learns. None of it needs a gradient."""
    steps = set(data_inputs(run))
    for node in run.graph.live:
        learns = _is_a_learned_map(node) or any(constant.learned for constant in node.constants)
        if node.live_parents and steps.issuperset(node.live_parents) and not learns:
            steps.add(node)
    return steps
