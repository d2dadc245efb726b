"""Places in an exported graph, and the rules that such a graph cannot show."""

from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loader.sources import shown
from attnspec.subject import Place

# An exporter merges equal weights and copies shared ones, folds tables and fills, and keeps one mode and one type.
NOT_SHOWN = frozenset(
    {"embedding.tied", "mask.half", "mask.training", "positions.buffer", "rotary.precision", "stack.own-parameters"}
)


@dataclass(frozen=True)
class NodePlace(Place):
    """Its `file` is the graph's path in angle brackets, which opens no file, and its `line` is the node's number."""

    node: str = field(default="", compare=False)
    source: tuple[str, int, str] | None = field(default=None, compare=False)  # file, line and text, as exported

    @property
    def cited(self) -> str:
        return f"node `{self.node}`"

    @property
    def located(self) -> tuple[str, int | None, str | None]:
        """For a report: the source's file, line and text; or just the graph's own file, if those were not kept."""
        if not self.source:
            return str(self.file)[1:-1], None, None
        file, line, text = self.source
        return shown(Path(file)), line, text or None
