"""What an attention hides, against what its caller asked it to hide, and the lines that decide it."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import torch

from attnspec.observe.scores import HIDDEN, Scores
from attnspec.observe.sites import Site
from attnspec.observe.specimen import Pass
from attnspec.paper.oracle import Array
from attnspec.parts.attention import Masking
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.frames import common
from attnspec.trace.graph import on_source_side
from attnspec.trace.source import behind, is_optional
from attnspec.trace.tape import MOVES, Node, tensors_in

# The inputs through which each sequence's padding can arrive; a token input counts once its padding id is known.
_PADDING = {
    False: ("keep", {"mask", "keep", "lengths", "tokens"}),
    True: ("source_keep", {"memory_mask", "source_keep", "source_lengths", "source"}),
}
TRIANGLE = r"tri[lu]?\b|tri[lu]_|[<>]=? ?[\w.]+(\[|\.unsqueeze|\.view)"


def offered(run: Pass, padding: Collection[str]) -> set[str]:
    """The inputs that can hide something in this call."""
    return {name for name in run.tensors if name not in ("tokens", "source") or name in padding}


def is_padded(site: Site, names: set[str]) -> bool:
    return bool(names & _PADDING[on_source_side(site.feeds[1].source)][1])


def asked(site: Site, inputs: dict[str, Array], names: set[str]) -> tuple[Array, Array]:
    """What these inputs allow each query to see, (B, 1, L, S), and which queries are real, (B, L)."""
    sides = [on_source_side(feed.source) for feed in site.feeds[:2]]

    def keep(side: bool, length: int) -> Array:
        name, carriers = _PADDING[side]
        if not names & carriers:
            return np.ones((site.B, length), bool)
        added = max(length - inputs[name].shape[1], 0)  # a class token, in front
        return _cropped(np.pad(inputs[name], ((0, 0), (min(added, 1), 0)), constant_values=True), (length,))

    given = np.repeat(keep(sides[1], site.S)[:, None], site.L, axis=1)
    for name in {(False, False): ("mask", "causal"), (False, True): ("memory_mask",)}.get((sides[0], sides[1]), ()):
        if name in names:
            given = given & _cropped(inputs[name], (site.L, site.S))
    return given[:, None], keep(sides[0], site.L)


def _cropped(mask: Array, lengths: tuple[int, ...]) -> Array:
    """A model may drop its input's last token, as teacher forcing does."""
    if any(have - need not in (0, 1) for have, need in zip(mask.shape[-len(lengths) :], lengths, strict=True)):
        raise Unreadable("its attention runs over a sequence of another length than its input's")
    return mask[..., : lengths[0]] if len(lengths) == 1 else mask[..., : lengths[0], : lengths[1]]


def observe_masking(run: Pass, site: Site, names: set[str]) -> Masking:
    scores = Scores(site)
    if scores.sees.shape[-1] != site.S:
        raise Unreadable("its queries do not meet every key")
    given, real = asked(site, run.inputs, names)
    early = [node for node in scores.maskings if node in scores.before]
    late = [node for node in scores.maskings if node not in scores.before]
    after = (scores.cleared & scores.sees.any(-1, keepdims=True)).any()  # a whole row may be cleared at no cost
    steps = (late if after else early) or scores.maskings
    soft = scores.marked & (scores.bias > HIDDEN)
    products = [node for node in early if node.op == "mul"] * bool(soft.any() and (scores.bias[soft] == 0).all())
    applied_at = (products or steps)[-1].place if steps else (scores.anchors or site.mixes)[0].place
    made = [n for n in run.tape.nodes if not n.roots and not n.learned and any(step.follows(n) for step in steps)]
    made = [node for node in made if any(c.follows(node) for step in steps for c in step.constants)]

    def last(*ops: str) -> Place | None:
        return next((node.place for node in reversed(made) if node.op in ops and node.place.file), None)

    how: Literal["none", "fill", "product", "after"] = "fill" if steps else "none"
    if after:
        how = "after"
    elif products:
        how = "product"
    fills = [value for node in early if node.op in ("masked_fill", "setitem") for value in node.args[1:]]
    fills += [node.kwargs.get("value") for node in early]
    triangle = last("tril", "triu", "tril_indices", "triu_indices", "le", "lt", "ge")
    leaves = [node.place for node in made if node.op == "leaf" and node.value.numel() > 1]

    def built_at() -> Place:
        found = (there for place in (*leaves, applied_at) if (there := behind(place, TRIANGLE)) != place)
        return triangle or _on_whole_rows(run, site, scores, made) or next(found, last("eq", "ne") or applied_at)

    return Masking(
        given=np.broadcast_to(given, scores.sees.shape),
        real=real,
        sees=scores.sees,
        weights=scores.level,
        bias=scores.bias,
        how=how,
        fill=min((float(value) for value in fills if isinstance(value, int | float)), default=0.0),
        applied_at=applied_at,
        built_at=built_at,
        padding_at=next((n.place for n in reversed(made) if n.op in ("eq", "ne") and n.parents[0].ids), applied_at),
        from_target=any(run.tape.inputs.get(name) in made for name in ("tokens", "mask", "causal", "keep")),
        hides_padded_queries=_on_queries(run, made),
        own_mask_at=_own_mask_at(run, site, made),
        drops_triangle=_drops_triangle(run, site),
        spread_at=last("repeat", "tile", "cat") or last("view", "reshape", "getitem", "expand") or applied_at,
        lost=lambda kind: _lost(run, site, scores, kind, made),
    )


def _on_queries(run: Pass, made: list[Node]) -> bool:
    """Whether padding reaches the mask as a column of queries and never as a row of keys."""
    tokens = [node for node in made if any(node.follows(ids) for ids in run.tape.inputs.values() if ids.ids)]
    thin = [node.shape[-2:] for node in tokens if len(node.shape) > 2 and node.children == [] and 1 in node.shape[-2:]]
    return bool(thin) and thin[-1][1] == 1 and thin[-1][0] > 1


def _own_mask_at(run: Pass, site: Site, made: list[Node]) -> Place | None:
    """The line, in a module around a cross-attention, that makes a mask of the target's ids for it alone."""
    target = run.tape.inputs.get("tokens")
    tests = [node for node in made if target and node.op in ("eq", "ne") and node.follows(target)]
    plain = (other for other in run.sites if len({on_source_side(feed.source) for feed in other.feeds}) == 1)
    constants = [c for other in plain for node in other.path for c in node.constants]
    if not tests or any(c.follows(tests[0]) for c in constants):
        return None
    around = common(tests[0].call, site.call)
    return next((call.site for call in tests[0].call.chain() if call.caller is around), tests[0].place)


def _drops_triangle(run: Pass, site: Site) -> bool:
    """Whether the code masks these scores with a triangle and drops the result, or makes one and never uses it."""
    for node in run.tape.nodes:
        beside = node.live_parents and node.live_parents[0] in (*site.products, *site.path)
        masks = node.constants if beside else [node] if node.op in ("tril", "triu") else []
        if any(_is_mask(run, mask, "causal", site.S, False) for mask in masks) and not run.output.follows(node):
            return bool(beside) or not (any(r.follows(node) for r in run.results) or is_optional(node.place))
    return False


def _lost(run: Pass, site: Site, scores: Scores, kind: str, made: list[Node]) -> tuple[bool, Place]:
    """Follow a mask that had no effect down the calls, to the line that lets go of it."""
    weights = site.weights.nodes
    for node in run.graph.live:
        beside = node.live_parents and node.live_parents[0] in (*site.products, *site.path)
        if beside and node.op in ("masked_fill", "where", "add") and not any(w.follows(node) for w in weights):
            return True, node.place
        picks = beside and node.op == "getitem" and any(p.value.dtype == torch.bool for p in node.parents)
        if picks and not node.children:  # the scores to hide are picked out, and nothing is put in their place
            return True, node.place

    if place := _on_whole_rows(run, site, scores, made):
        return True, place

    source = on_source_side(site.feeds[1].source)
    masks = [n for n in run.tape.nodes[: site.out.number] if _is_mask(run, n, kind, site.S, source)]
    inner, owner = (scores.anchors or site.mixes)[0], site.call.owner()
    # The attention does apply a mask, and none that would do was dropped on the way: the mistake is in the making.
    outside = [n for n in made if n.place.file and owner not in n.call.chain() and n.op not in MOVES]
    joined = [node for node in made if len(node.parents) > 1 and any(mask in node.parents for mask in masks)]
    if kind == "causal" and joined:
        return False, joined[-1].place
    if outside and (not masks if kind == "causal" else any(mask in made for mask in masks)):
        return False, outside[-1].place

    tensors, below, callers = {id(node.tensor) for node in masks}, inner.place, set(owner.chain()) - {owner}
    for call in inner.call.chain():
        held = any(id(t) in tensors for t in tensors_in(list(call.arguments.values())))
        if held or any(common(node.call, inner.call) is call for node in masks if node.op != "input"):
            unused = [
                mask for mask in masks if mask.place.file and not run.output.follows(mask) and mask.call is not call
            ]
            return held and call not in callers, unused[-1].place if unused and made and not held else below
        below = call.site if call.site.file else below
    takes_mask = owner.site.file and any("mask" in name for name in owner.arguments)
    return False, owner.site if takes_mask and (not made or kind == "causal") else inner.place


def _on_whole_rows(run: Pass, site: Site, scores: Scores, made: list[Node]) -> Place | None:
    """Where the only mask becomes a column. Added to the scores, it shifts whole rows, which a softmax undoes."""
    if [node.op for node in scores.maskings] not in (["add"], ["sub"]) or site.L == 1:
        return None
    given = [node for node in made if any(map(node.follows, run.tape.inputs.values()))]
    columns = [node for node in given if node.shape[-2:] == (site.L, 1)]
    if not any(constant in columns for constant in scores.maskings[0].constants):
        return None
    return next((node.place for node in columns if node.place.file), None)


def _is_mask(run: Pass, node: Node, kind: str, length: int, source: bool) -> bool:
    if node.roots or node.learned or node.ids or not node.shape:
        return False
    if kind == "causal":
        square = node.shape[-2:] == (length, length)
        return square and bool((node.value[..., 0, -1] != node.value[..., -1, 0]).all())
    carriers = [run.tape.inputs[name] for name in _PADDING[source][1] if name in run.tape.inputs]
    return any(map(node.follows, carriers))
