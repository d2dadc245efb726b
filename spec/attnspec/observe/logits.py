"""The map from a stack's output back to the vocabulary."""

from attnspec.observe.parameters import weights_read
from attnspec.observe.wiring import Wiring
from attnspec.parts.embeddings import Logits
from attnspec.trace.graph import array, is_dense
from attnspec.trace.vocabulary import NORMS, SCALINGS


def observe_logits(wiring: Wiring) -> Logits | None:
    """None unless the last linear map after the stacks has the size of an embedding's vocabulary."""
    run, weights = wiring.run, weights_read(wiring.run)
    embeddings = [weight for weight in weights if any(lookup.follows(weight) for lookup in run.tape.lookups)]
    maps = [node for node in run.graph.live if is_dense(node) and node not in wiring.taken and run.output.follows(node)]
    if not (maps and wiring.stacks and any(len(embedding.value) in maps[-1].shape for embedding in embeddings)):
        return None
    head, last_step = maps[-1], wiring.stacks[-1][-1][-1]
    matrices = [
        weight for weight in weights if len(weight.shape) == 2 and any(c.follows(weight) for c in head.constants)
    ]
    way = run.graph.between([last_step.result], [run.output])
    norms = [node for node in way if node.op in NORMS and head.follows(node)]  # a norm undoes any factor before it
    free = (node for node in way if node not in wiring.taken and all(map(node.follows, norms)))
    scalings = (node for node in free if node.op in SCALINGS and len(node.live_parents) == 1)
    return Logits(
        place=head.place,
        matrices=len({weight.tensor.data_ptr() for weight in embeddings + matrices}),
        scaled_at=next((node.place for node in scalings), None),
        values=array(run.output.value),
        last_place=next((node.place for node in way if node.op in ("softmax", "exp", "div")), run.output.place),
    )
