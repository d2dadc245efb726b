"""What a report is about."""

from dataclasses import dataclass, field

from attnspec.result import Result
from attnspec.settings import Waiver


@dataclass
class Run:
    results: list[Result]  # in the order of the targets
    stale: list[Waiver] = field(default_factory=list)
