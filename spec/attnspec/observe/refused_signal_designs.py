"""Designs for images and frames that no rule covers. Read as a plain stack, their steps would pass for mistakes."""

from attnspec.observe.blocks import Block
from attnspec.observe.sites import Site
from attnspec.paper.cases import SIGNALS
from attnspec.trace.errors import Unreadable
from attnspec.trace.graph import Graph
from attnspec.trace.vocabulary import PICKS, RANDOM


def refuse_pyramids(sites: list[Site]) -> None:
    """All attentions within an image or its frames must be over the same positions."""
    own = [site for site in sites if all(source.roots <= set(SIGNALS) for source in site.sources)]
    for site in own:
        if (site.B, site.L, site.S) != (site.graph.sizes.B, own[0].L, own[0].L):
            where = site.mixes[0].place.cited
            raise Unreadable(f"its attention at {where} is over fewer or other positions, which no rule covers")


def refuse_partial_networks(graph: Graph, networks: list[Block], sites: list[Site]) -> None:
    """Class tokens may have a network of their own, or none. The network after the last attention may be a head."""
    for network in networks if graph.signal_starts and sites else ():
        is_among_layers = sites[-1].out.follows(network.end)
        if is_among_layers and graph.sequence(network.start).shape[1] not in {site.L for site in sites}:
            raise Unreadable(f"the network at {network.key.place.cited} takes only some of its positions")


def refuse_drawn_patches(graph: Graph) -> None:
    """A masked autoencoder keeps a random few of its patches, in evaluation mode too."""
    draws = [node for node in graph.tape.nodes if node.op in RANDOM] if graph.signal_starts else []
    for node in (node for node in graph.live if node.op in PICKS):
        if any(index.follows(draw) for index in node.parents if not index.real for draw in draws):
            raise Unreadable(f"it picks positions at random at {node.place.cited}, which no rule covers")
