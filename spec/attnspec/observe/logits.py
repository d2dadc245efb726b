"""The map from a stack's output back to the vocabulary."""

from attnspec.observe.parameters import vocabulary_sizes, weights_read
from attnspec.observe.wiring import Wiring
from attnspec.parts.embeddings import Logits
from attnspec.subject import Place
from attnspec.trace.graph import array, is_dense
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import NORMS, SCALINGS


def observe_logits(wiring: Wiring) -> Logits | None:
    """The last linear map after the stacks, if it has the size of an embedding's vocabulary."""
    run, weights = wiring.run, weights_read(wiring.run)
    embeddings, head = _weights_used_by(run.tape.lookups, weights), _last_map(wiring)
    if not (head and wiring.stacks and any(size in head.shape for size in vocabulary_sizes(run))):
        return None
    matrices = [weight for weight in _weights_used_by(head.constants, weights) if len(weight.shape) == 2]
    way = run.graph.between([wiring.stacks[-1][-1][-1].result], [run.output])
    return Logits(
        place=head.place,
        matrices=len({weight.tensor.data_ptr() for weight in embeddings + matrices}),
        scaled_at=_scaled_at(wiring, way, head),
        values=array(run.output.value),
        last_place=next((node.place for node in way if node.op in ("softmax", "exp", "div")), run.output.place),
    )


def _weights_used_by(steps: list[Node], weights: list[Node]) -> list[Node]:
    return [weight for weight in weights if any(step.follows(weight) for step in steps)]


def _last_map(wiring: Wiring) -> Node | None:
    """The last linear map toward the output that belongs to no block."""
    maps = (node for node in reversed(wiring.graph.live) if is_dense(node) and node not in wiring.in_blocks)
    return next(filter(wiring.run.output.follows, maps), None)


def _scaled_at(wiring: Wiring, way: list[Node], head: Node) -> Place | None:
    """Where the logits get a constant factor. A norm before the last map undoes any factor before it."""
    norms = [node for node in way if node.op in NORMS and head.follows(node)]
    free = (node for node in way if node not in wiring.in_blocks and all(map(node.follows, norms)))
    return next((node.place for node in free if node.op in SCALINGS and len(node.live_parents) == 1), None)
