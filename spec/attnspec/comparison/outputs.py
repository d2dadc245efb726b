"""Which outputs of two runs should agree, and at which of their numbers."""

import torch
from torch import Tensor

from attnspec.comparison.alignment import Link
from attnspec.comparison.layouts import distance, laid_out, ranked
from attnspec.comparison.trials import Trial
from attnspec.observe.specimen import Pass
from attnspec.trace.errors import Unreadable
from attnspec.trace.tape import Node


class Outputs:
    """Raises Unreadable if the main ones do not correspond."""

    def __init__(self, trial: Trial, a: Pass, b: Pass, is_drop_in: bool) -> None:
        self.trial, self.is_last_only = trial, False
        self.links: list[Link] = []
        own_a, own_b = _returned(a, is_drop_in), _returned(b, is_drop_in)
        mains = own_a[:1] + own_b[:1]
        for node in own_a[:]:
            if fitting := [each for other in own_b if (each := _link(node, other))]:
                self.links.append(min(fitting, key=lambda link: distance(link.b.value, link.expected) > 1e-3))
                own_a.remove(node)
                own_b.remove(self.links[-1].b)
        extras = (("A", own_a), ("B", own_b))
        self.notes = [f"Only {side} returns a tensor of shape {node.shape}." for side, own in extras for node in own]
        if not self.links and len(mains) == 2:
            last_a, last_b = _last_position(a, mains[0]), _last_position(b, mains[1])
            if bool(last_a) != bool(last_b) and (link := _link(last_a or mains[0], last_b or mains[1])):
                self.links, self.is_last_only = [link], True
                self.notes = [f"{'B' if last_a else 'A'} returns only the last position, so only that was compared."]
        if not any(link.a in mains or link.b in mains for link in self.links):
            shapes = [" and ".join(str(node.shape) for node in own) or "no tensor" for own in (own_a, own_b)]
            raise Unreadable("A returns {}, and B {}".format(*shapes))

    def error(self, observed: list[Tensor] | None = None) -> float:
        """Of B's outputs, or of other values in their places. Where A has NaN, nothing is expected."""
        errors = []
        for link, value in zip(self.links, observed or [link.b.value for link in self.links], strict=True):
            counts = laid_out(self._real(link.a), link.layout) & ~link.expected.isnan()
            errors.append(distance(torch.where(counts, value, link.expected), link.expected))
        return max(errors)

    @property
    def with_nan(self) -> list[str]:
        """The sides that give NaN at a position that is no padding."""
        real = [(link, laid_out(self._real(link.a), link.layout)) for link in self.links]
        values = {"A": [link.expected[at] for link, at in real], "B": [link.b.value[at] for link, at in real]}
        return [side for side, own in values.items() if any(value.isnan().any() for value in own)]

    def _real(self, output: Node) -> Tensor:
        """Where an output of A is not at a padded position."""
        shape, s = output.shape, self.trial.sizes
        for length, name in ((s.L, "keep"), (s.S, "source_keep")):
            keep = torch.from_numpy(self.trial.inputs[name])
            if self.is_last_only and s.B in shape:
                return _spread(keep[:, -1], [shape.index(s.B)], shape)
            if shape[:1] == (s.B * length,):
                return _spread(keep, [0], shape)
            if s.B in shape and length in shape:
                batch, time = shape.index(s.B), shape.index(length)
                return _spread(keep if batch < time else keep.T, [batch, time], shape)
        return torch.ones(shape, dtype=torch.bool)


def _spread(keep: Tensor, axes: list[int], shape: tuple[int, ...]) -> Tensor:
    return keep.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)]).expand(shape)


def _returned(run: Pass, everything: bool) -> list[Node]:
    """That with the most work behind it comes first. Attention weights and caches have no agreed form."""
    nodes = [node for node in dict.fromkeys(run.results) if node.value.numel()]
    usual = [node for node in nodes if node.roots and len(node.shape) in (2, 3)]
    usual = [node for node in usual if len(node.shape) == 2 or run.graph.sizes.B in node.shape]
    return sorted(nodes if everything or not usual else usual, key=lambda node: -node.ancestry.bit_count())


def _link(a: Node, b: Node) -> Link | None:
    return next((Link(a, b, layout) for _, layout in ranked(a.value, b.value)), None)


def _last_position(run: Pass, node: Node) -> Node | None:
    """One more step on the tape."""
    if not (axes := run.graph.axes(node)) or len(node.shape) != 3:
        return None
    return run.tape.record(lambda: node.tensor.permute(axes)[:, -1]).results[0]
