"""The shape table and the heat maps of a report."""

import numpy as np

from attnspec.paper import oracle
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.result import Picture, ShapeTable
from attnspec.subject import Subject


def illustrate(subject: Subject) -> None:
    """Add the shape table and the pictures of the subject's first attention and first embedding."""
    for part in subject.of("attention")[:1] + subject.of("embedding")[:1]:
        if isinstance(part, Attention):
            subject.shapes.append(ShapeTable(part.place.component, part.shapes))
            if part.k.shape[2] == part.visible.shape[3]:  # each query meets every key
                subject.pictures.append(_weights(part))
        elif isinstance(part, Embedding) and not part.learned and part.table.any():
            subject.pictures.append(_positions(part))


def _weights(attention: Attention) -> Picture:
    expected = oracle.softmax(oracle.hide(oracle.scores(attention.q, attention.k), attention.visible))
    grids = (np.nan_to_num(weights[0, 0, :16, :16]).tolist() for weights in (expected, attention.weights))
    return Picture(f"{attention.place.component}: the first head's weights", "attention", *grids)


def _positions(embedding: Embedding) -> Picture:
    tables = (oracle.sinusoids(*embedding.table.shape[1:]), np.nan_to_num(embedding.table[0]))
    grids = (table[:16, :32].tolist() for table in tables)
    return Picture(f"{embedding.table_place.component}: positions by column", "positions", *grids)
