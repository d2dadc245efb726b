"""One difference, before it becomes a finding."""

import re
from dataclasses import dataclass

from attnspec.parts.graphs import NodePlace
from attnspec.result import Picture, Witness
from attnspec.subject import Place

# For each kind, what to do about it.
HELP = {
    "weight-transposed": "transpose it when you load it, or no longer do so.",
    "weight-misplaced": "load each weight into the place that has its job.",
    "weight-differs": "load it, and look at what `load_state_dict` reports as missing.",
    "weight-shared": "give each place a weight of its own.",
    "weight-unpaired": "give both that weight, or neither.",
    "weight-shape": "give it A's shape.",
    "weight-order": "reorder the weights when you load them, or use A's order in the code.",
    "other-epsilon": "use A's epsilon.",
    "other-activation": "use A's activation.",
    "other-factor": "use A's factor.",
    "other-mask": "hide the keys that A hides.",
    "other-design": "make A's choice.",
    "other-constant": "compute it as A does.",
    "other-order": "split, join and move the axes as A does.",
    "other-input": "pass the value that A passes.",
    "other-dropout": "apply dropout only in training.",
    "other-output": "return what A returns.",
    "other-step": "compute it as A does.",
    "step-missing": "add A's step.",
    "step-added": "leave the step out.",
    "raises": "accept the call that A accepts.",
}


@dataclass
class Difference:
    kind: str
    says: str  # what A does and what B does, in sentences
    a: Place
    b: Place
    picture: Picture | None = None
    witness: Witness | None = None
    weight: str | None = None  # the one of B that is wrongly loaded

    @property
    def identity(self) -> object:
        """One line of B is one difference, however often it runs. But each wrong weight is one of its own."""
        if isinstance(self.b, NodePlace):  # in a graph each layer has nodes of its own
            return self.weight or (self.kind, self.b.source or re.sub(r"\d+", "", self.b.node))
        return self.weight or (self.b.file, self.b.line)
