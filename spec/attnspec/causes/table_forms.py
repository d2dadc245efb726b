"""The harmless ways in which a table differs from the paper's sinusoids. One table may have several of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from attnspec.paper.oracle import Array
from attnspec.parts.embeddings import Embedding


@dataclass
class Form:
    in_halves: bool
    counts_down: bool
    has_zero_row: bool
    factor: float

    @property
    def says(self) -> str:
        differences = {
            "puts all the sines before all the cosines": self.in_halves,
            "counts its positions from the end": self.counts_down,
            "leaves the row of position 0 at zero": self.has_zero_row,
            f"multiplies its sinusoids by {self.factor:.3g}": self.factor != 1,
        }
        return ", and ".join(words for words, holds in differences.items() if holds) + "."


def read_form(embedding: Embedding) -> Form | None:
    """The harmless ways in which the table differs. None if it differs in some other way too."""
    choices = product(_layouts(embedding), (False, True), (False, True))
    for (in_halves, waves), counts_down, has_zero_row in choices:
        upright = replace(embedding, table=embedding.table[:, ::-1]) if counts_down else embedding
        encoding = np.vstack([np.zeros(embedding.d_model), waves[1:]]) if has_zero_row else waves
        measured = float(np.linalg.norm(upright.table[0, -1]) / np.linalg.norm(waves[len(upright.table[0]) - 1]))
        for factor in (1, measured):
            if 1e-3 < factor <= 1 and upright.adds(factor * encoding):
                return Form(in_halves, counts_down, has_zero_row, factor)
    return None


def _layouts(embedding: Embedding) -> Iterator[tuple[bool, Array]]:
    """For each layout of sinusoids, whether it is in halves, and its table."""
    papers, pairs = embedding.papers_table, embedding.d_model // 2
    yield False, papers
    yield True, np.hstack([papers[:, 0::2], papers[:, 1::2]])
    if embedding.d_model % 2 == 0:
        tensor2tensor = np.arange(len(papers))[:, None] * 10000.0 ** (-np.arange(pairs) / max(pairs - 1, 1))
        yield True, np.hstack([np.sin(tensor2tensor), np.cos(tensor2tensor)])
