"""End to end: which inputs move which outputs."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from attnspec.observe.specimen import Pass
from attnspec.observe.wiring import Wiring
from attnspec.paper.oracle import Array
from attnspec.parts.model import Dependence, Event
from attnspec.subject import Place
from attnspec.trace.graph import is_product, on_source_side
from attnspec.trace.tape import Node

_MOST = 8  # positions to try in a sequence whose length is fixed in the code
_BANNED = -1e3  # a logit that is kept below this is set by hand, and would swamp the others
_POOLS = ("sum", "mean", "max", "amax")
_PICKS = ("gather", "take_along_dim", "index_select", "getitem")


def _judged(run: Pass) -> Node | None:
    """The output as a sequence; or the last layer's, if what follows it pools, picks or points at positions."""
    graph, end = run.graph, run.graph.last_sequence(run.output)
    if not end or not run.sites:
        return end
    late = [node for node in graph.between([run.sites[-1].out], [run.output]) if not graph.is_routed(node)]
    picks = any(is_product(node) or (node.op in _PICKS and node.constants) for node in late)
    length = graph.sequence(end).shape[1]
    picks |= any(node.op == "getitem" for node in late) and length < run.sites[-1].L
    if not picks and not any(node.op in _POOLS for node in graph.between([end], [run.output])):
        return end
    results = (layer[-1].result for stack in Wiring(run, run.module).stacks for layer in stack)
    return max((n for n in results if end.follows(n) and graph.axes(n)), key=lambda n: n.number, default=end)


def observe_dependence(open_: Pass, masked: Pass, place: Place, causal: bool, padded: set[bool]) -> Dependence | None:
    """`padded` holds the sides, True for the source's, whose padding the code is told of."""
    ends = {run: _judged(run) for run in (open_, masked)}
    starts = {run: run.graph.starts for run in ends}
    if not all(ends.values()) or not all(starts.values()):
        return None

    def output(run: Pass, change: Callable[[Node, Array], Array]) -> Array:
        graph, end = run.graph, ends[run]
        assert end
        given = {node: graph.native(node, change(node, graph.sequence(node))) for node in starts[run]}
        values = graph.sequence(end, graph.replay(given, [end])[0])
        return np.where((values < _BANNED).all((0, 1)), 0, values)

    def moved(chosen: Callable[[Node, Array], Array]) -> Array:
        """How far each output position moves when the chosen input positions do, relative to its size."""

        def change(node: Node, x: Array) -> Array:
            return x + chosen(node, np.zeros(x.shape[:2], bool))[..., None] * masked.graph.random.normal(size=x.shape)

        distance: Array = np.abs(output(masked, change) - usual).max(-1) / np.nanmax(np.abs(usual))
        return distance

    usual = output(masked, lambda _, x: x)
    real = masked.inputs["keep"][:, : usual.shape[1]] | (False not in padded)

    def reach(side: Literal["target", "source"]) -> Array:
        source = side == "source"
        lengths = [masked.graph.sequence(node).shape[1] for node in starts[masked] if on_source_side(node) is source]

        def at(position: int) -> Callable[[Node, Array], Array]:
            return lambda node, none: (
                none
                | (
                    (on_source_side(node) is source)
                    & np.outer(np.arange(len(none)) == 0, np.arange(none.shape[1]) == position)
                )
            )

        columns = [moved(at(j))[0, :_MOST] for j in range(min([*lengths, _MOST]) if lengths else 0)]
        return np.array(columns).T

    def pads(node: Node, none: Array) -> Array:
        keep = masked.inputs["source_keep" if on_source_side(node) else "keep"][:, : none.shape[1]]
        chosen: Array = ~keep & (on_source_side(node) in padded)
        return chosen

    def reordered() -> float:
        """Rotate the source, or else the only sequence; what is left once the outputs are rotated back."""
        source = any(map(on_source_side, starts[open_]))
        rotated = output(open_, lambda node, x: np.roll(x, 1, 1) if on_source_side(node) is source else x)
        before = output(open_, lambda _, x: x)
        return float(np.abs((rotated if source else np.roll(rotated, -1, 1)) - before).max() / np.abs(before).max())

    def not_finite() -> Event | None:
        for run, values in ((open_, output(open_, lambda _, x: x)), (masked, usual[real])):
            if not np.isfinite(values).all():
                first = next(node for node in run.graph.live if node.value.isnan().any() or node is ends[run])
                return Event(first.place, "padded" if run is masked else "")
        return None

    if real.shape != usual.shape[:2]:
        return None
    return Dependence(
        place=place,
        causal=causal,
        from_tokens=all(node.op != "input" for node in starts[open_]),
        reach=reach,
        by_padding=lambda: float(moved(pads)[real].max()) if padded else None,
        by_other_samples=lambda: float(moved(lambda _, none: none | (np.arange(len(none)) > 0)[:, None])[0].max()),
        by_order=reordered,
        not_finite=not_finite,
    )
