"""Each stage of an attention, with the shape and the line that it has in the code."""

from dataclasses import replace

from attnspec.observe.scores import Scores
from attnspec.observe.sites import Site
from attnspec.parts.graphs import NodePlace
from attnspec.result import Stage
from attnspec.trace.tape import Node


def stages(site: Site, scores: Scores) -> list[Stage]:
    def stage(name: str, symbols: str, node: Node) -> Stage:
        if isinstance(node.place, NodePlace):  # its line is only a node's number
            return Stage(name, symbols, node.shape)
        return Stage(name, symbols, node.shape, node.place.file, node.place.line)

    found = [replace(stage("input", "(B, L, d_model)", site.feeds[0].source), file=None, line=None)]
    for name, width, feed in zip("qkv", ("d_k", "d_k", "d_v"), site.feeds, strict=True):
        found += [stage(f"{name} projected", f"(B, L, h·{width})", dense) for dense in feed.linear_maps[:1]]
    for name, width, rows in zip("qkv", ("d_k", "d_k", "d_v"), site.rows, strict=True):
        node, last = rows.nodes[0], rows.index.shape[-1]
        if node.shape[-1] != last and node.live_parents:  # K, before it is transposed for the product
            node = node.live_parents[0]
        found.append(stage(f"{name} split", f"(B, h, L, {width})", node))
    found += [
        stage("scores", "(B, h, L, L)", site.products[0]),
        stage("weights", "(B, h, L, L)", scores.softmax.nodes[0]),
        stage("weights · V", "(B, h, L, d_v)", site.mixes[0]),
        *(stage("concatenated", "(B, L, h·d_v)", dense.live_parents[0]) for dense in site.w_o[:1]),
    ]
    return [*found, stage("output", "(B, L, d_model)", site.out)] if site.w_o else found
