"""Put other values into a recorded pass, and measure how far its output moves."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from attnspec.observe.specimen import Pass
from attnspec.paper.oracle import Array
from attnspec.parts.replaceable import Replaceable
from attnspec.trace.graph import array
from attnspec.trace.tape import Node

BANNED_LOGIT = -1e3  # a logit below this bans its word, and would swamp the others in a measure


def output_moves(run: Pass, given: Mapping[Node, Tensor]) -> float:
    """How far the output moves with these values, relative to its size.

    Where another fault cuts the values off from the output, the last of them is measured in its place.
    """
    end = run.output if any(map(run.output.follows, given)) else max(given, key=lambda node: node.number)
    before, after = array(end.value), array(run.graph.replay(given, [end])[0])
    is_counted = ~(before < BANNED_LOGIT)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm((after - before)[is_counted]) / np.linalg.norm(before[is_counted]))


def replaceable(run: Pass, node: Node) -> Replaceable:
    return Replaceable(run.graph.sequence(node), lambda other: output_moves(run, {node: run.graph.native(node, other)}))


def replaceable_input(run: Pass, start: Node, end: Node) -> Replaceable:
    """The value `start` as the steps up to `end` read it. All other steps read it as it was."""

    def moves_output(other: Array) -> float:
        (result,) = run.graph.replay({start: run.graph.native(start, other)}, [end])
        return output_moves(run, {end: result})

    return Replaceable(run.graph.sequence(start), moves_output)
