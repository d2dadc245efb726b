"""Places in an exported graph, and the rules that such a graph cannot show."""

from dataclasses import dataclass, field

from attnspec.subject import Place

# An exporter merges equal weights and copies shared ones, folds tables and fills, and keeps one mode.
NOT_SHOWN = frozenset({"embedding.tied", "mask.half", "mask.training", "positions.buffer", "stack.own-parameters"})


@dataclass(frozen=True)
class NodePlace(Place):
    """Its `file` is a name that opens no file, and its `line` is the node's number."""

    node: str = field(default="", compare=False)
    source: tuple[str, int, str] | None = field(default=None, compare=False)  # file, line and text, as exported

    @property
    def cited(self) -> str:
        return f"node {self.node}"
