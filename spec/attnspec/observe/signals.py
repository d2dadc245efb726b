"""Designs for images and frames that no rule covers. Read as a plain stack, their steps would pass for mistakes."""

from attnspec.observe.sites import Site
from attnspec.paper.cases import SIGNALS
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph, is_product, is_spatial


def refuse_convolutions(graph: Graph) -> None:
    """Those of a front or a head are left alone. Within or between the layers, they mix positions on purpose."""
    if not graph.signal_starts:
        return
    joins = [node for node in graph.live if is_product(node) or (node.op == "add" and len(node.live_parents) > 1)]
    for node in graph.live:
        is_in_front = node in graph.fronts or node in graph.signal_starts.values()
        if is_spatial(node) and not is_in_front and any(join.follows(node) for join in joins):
            raise Unreadable(f"it convolves or pools among its layers at {node.place.cited}, which no rule covers")


def refuse_pyramids(sites: list[Site]) -> None:
    """All attentions within an image or its frames must be over the same positions."""
    own = [site for site in sites if all(source.roots <= set(SIGNALS) for source in site.sources)]
    for site in own:
        if (site.B, site.L, site.S) != (site.graph.sizes.B, own[0].L, own[0].L):
            where = site.mixes[0].place.cited
            raise Unreadable(f"its attention at {where} is over fewer or other positions, which no rule covers")
