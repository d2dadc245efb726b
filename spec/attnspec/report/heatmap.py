"""A picture's matrices as small PNG images, one pixel to a cell, on one colour scale."""

import base64
import math
import struct
import zlib
from dataclasses import dataclass

from attnspec.result import Grid, Picture

Colour = tuple[int, int, int]
BLANK, BLUE, ORANGE, RED, BLACK = (241, 244, 248), (23, 84, 166), (200, 98, 10), (207, 34, 46), (0, 0, 0)
FAINTEST = 0.05  # of the scale: a smaller difference is not stretched to full colour, so rounding stays blank
SIDE, CELL = 240, 26  # the most pixels on the page for a matrix's longer side, and for one cell


@dataclass(frozen=True)
class Panel:
    label: str
    caption: str
    image: str  # a data URL
    rows: int
    columns: int

    @property
    def cell(self) -> float:
        """Pixels on the page: whole where there is room, so that the cells are equal."""
        return min(CELL, SIDE // max(self.rows, self.columns)) or SIDE / max(self.rows, self.columns)


def panels(picture: Picture) -> list[Panel]:
    """Expected, observed and, where their shapes agree, the difference."""
    named = {"expected": picture.expected, "observed": picture.observed}
    scale = max(map(_largest, named.values())) or 1.0
    drawn = [
        _panel(label, _caption(grid, picture), grid, scale, BLUE) for label, grid in named.items() if grid and grid[0]
    ]
    if len(drawn) == 2 and list(map(len, picture.expected)) == list(map(len, picture.observed)):
        rows = zip(picture.expected, picture.observed, strict=True)
        gaps = [[abs(a - b) for a, b in zip(*pair, strict=True)] for pair in rows]
        cells = [gap for row in gaps for gap in row]
        if picture.kind == "mask":
            caption = f"{sum(map(bool, cells))} of {len(cells)} cells"
        else:
            caption = f"at most {max(cells):.2g}" if all(map(math.isfinite, cells)) else "not finite where black"
        drawn.append(_panel("difference", caption, gaps, max(_largest(gaps), FAINTEST * scale), RED))
    return drawn


def _finite(grid: Grid) -> list[float]:
    return [value for row in grid for value in row if math.isfinite(value)]


def _largest(grid: Grid) -> float:
    return max(map(abs, _finite(grid)), default=0.0)


def _caption(grid: Grid, picture: Picture) -> str:
    values = _finite(grid)
    size = f"{len(grid)} × {len(grid[0])}"
    return size if picture.kind == "mask" or not values else f"{size}, {min(values):.2g} to {max(values):.2g}"


def _panel(label: str, caption: str, grid: Grid, scale: float, positive: Colour) -> Panel:
    lines = (bytes([0, *(channel for value in row for channel in _colour(value / scale, positive))]) for row in grid)
    header = struct.pack(">IIBBBBB", len(grid[0]), len(grid), 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(lines)), b"IEND")
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return Panel(label, caption, f"data:image/png;base64,{base64.b64encode(png).decode()}", len(grid), len(grid[0]))


def _colour(value: float, positive: Colour) -> tuple[int, ...]:
    if not math.isfinite(value):
        return BLACK
    full = positive if value > 0 else ORANGE
    return tuple(round(blank + (end - blank) * abs(value)) for blank, end in zip(BLANK, full, strict=True))
