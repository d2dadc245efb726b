"""The map from a stack's output back to the vocabulary."""

from attnspec.observe.parameters import weights_read
from attnspec.observe.wiring import Wiring
from attnspec.parts.embeddings import Logits
from attnspec.trace.graph import array, is_dense
from attnspec.trace.vocabulary import SCALINGS


def observe_logits(wiring: Wiring) -> Logits | None:
    run = wiring.run
    tables = [leaf for node in run.tape.lookups for leaf in weights_read(run) if node.follows(leaf)]
    heads = [n for n in run.graph.live if is_dense(n) and n not in wiring.taken and run.output.follows(n)]
    if not (tables and heads and wiring.stacks and any(len(table.value) in heads[-1].shape for table in tables)):
        return None
    head = heads[-1]
    matrices = [
        leaf for leaf in weights_read(run) if len(leaf.shape) == 2 and any(c.follows(leaf) for c in head.constants)
    ]
    way = run.graph.between([wiring.stacks[-1][-1][-1].result], [run.output])
    scalings = [n for n in way if n.op in SCALINGS and n not in wiring.taken and len(n.live_parents) == 1]
    softmaxes = [node for node in way if node.op in ("softmax", "exp", "div")]
    return Logits(
        place=head.place,
        matrices=len({leaf.tensor.data_ptr() for leaf in tables + matrices}),
        scaled_at=scalings[0].place if scalings else None,
        values=array(run.output.value),
        last_place=(softmaxes or [run.output])[0].place,
    )
