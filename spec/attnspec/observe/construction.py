"""Build a component once more, to see its constructors' arguments and the weights that it starts with."""

import sys
from types import FrameType

from torch import Tensor

from attnspec.observe.members import members
from attnspec.observe.specimen import Specimen
from attnspec.trace.frames import Call, Stack, is_users
from attnspec.trace.tape import Node, Tape


class Construction:
    def __init__(self, specimen: Specimen) -> None:
        self.specimen, self.stack = specimen, Stack(specimen.name)
        self.stack.start(sys._getframe(), specimen.recipe.build)
        profiler = sys.getprofile()
        with specimen.conditions():
            sys.setprofile(self._note_constructor)
            try:
                self.module = specimen.build()
            except Exception:  # the user's constructor may work only once, and then gives no evidence
                self.module = None
            finally:
                sys.setprofile(profiler if callable(profiler) else None)  # a profiler in C cannot be put back

    def _note_constructor(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "__init__" and is_users(frame.f_code.co_filename):
            self.stack.here()

    @property
    def calls(self) -> list[Call]:
        """The calls of the user's constructors."""
        return self.stack.calls

    def first_weights(self, tape: Tape) -> dict[Node, Tensor]:
        """The weights as the code initialises them, as values for a replay."""
        pairs = zip(members(self.specimen.module), members(self.module), strict=False)
        first = {id(used): new.data for (*_, used), (*_, new) in pairs if isinstance(new, Tensor)}
        weights = (node for node in tape.nodes if node.op == "leaf" and node.learned and id(node.tensor) in first)
        found = {node: first[id(node.tensor)].to(node.value.dtype) for node in weights}
        return {node: weight for node, weight in found.items() if weight.shape == node.shape}
