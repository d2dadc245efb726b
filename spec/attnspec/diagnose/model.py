"""Why a positional encoding fails at an odd width."""

from collections.abc import Iterator

from attnspec.diagnose.common import said
from attnspec.parts.model import Resizable
from attnspec.rules import Diagnosis


def odd_width(resizable: Resizable) -> Iterator[Diagnosis]:
    if failure := resizable.failure(resizable.at(d_model=resizable.sizes.d_model + 1)):
        yield said("pe-odd-width", failure.place, f"fails when d_model is odd: {failure.text}")
