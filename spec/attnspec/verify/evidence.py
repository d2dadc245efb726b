"""What a fault must show before it is reported, and what makes a departure from the paper a variant."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from attnspec.causes.cause import Diagnosis
from attnspec.paper.tolerance import ROUNDING
from attnspec.parts.graphs import NodePlace
from attnspec.result import Witness
from attnspec.rules import Clause


def weighed(diagnoses: list[Diagnosis], clause: Clause, measured: str) -> Iterator[Diagnosis]:
    """Each fault with its witness, unless its experiment moves nothing. `measured` is what the clause said."""
    for diagnosis in diagnoses:
        if diagnosis.cause.level != "fault":
            yield diagnosis
            continue
        sign = diagnosis.sign
        witness = sign.experiment() if sign.experiment else None
        if witness and witness.moved is not None and witness.moved <= ROUNDING:
            continue
        witness = witness or Witness(f"It was run and held to {clause.id}. {measured or f'It {sign.says}'}")
        yield replace(diagnosis, witness=witness, meant=_why_meant(diagnosis))


def _why_meant(diagnosis: Diagnosis) -> str | None:
    if not diagnosis.cause.published or diagnosis.sign.is_never_meant:
        return None
    place = diagnosis.sign.place
    file = place.source[0] if isinstance(place, NodePlace) and place.source else place.file
    if {"site-packages", "dist-packages"} & set(Path(file or "").parts):
        return "it is in an installed library"
    return diagnosis.sign.meant() if diagnosis.sign.meant else None
