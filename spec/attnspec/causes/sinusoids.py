"""Causes within a table of sinusoids. They are told apart by the frequencies that the table shows."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import isclose, log
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.positions import TABLE_CLAUSES, table_sign
from attnspec.causes.table_forms import read_form
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Map
from attnspec.paper.tolerance import close
from attnspec.parts.embeddings import Embedding

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


@dataclass
class Frequencies:
    by_column: Array
    of_sines: Array  # one for each pair of columns
    of_cosines: Array


def _read_frequencies(embedding: Embedding) -> Frequencies | None:
    """The frequencies, if each column is a sine or cosine of the position times one, interleaved or in halves.

    Row 0 says nothing of them, and some code leaves it at zero.
    """
    table, pairs = embedding.table[0], embedding.d_model // 2
    columns = np.arange(embedding.d_model)
    # Row 1 holds sin(ω) or cos(ω). A sine's row 2 holds 2 sin(ω) cos(ω).
    with np.errstate(invalid="ignore", divide="ignore"):
        if_sine, if_cosine = np.arctan2(table[1], table[2] / (2 * table[1])), np.arccos(np.clip(table[1], -1, 1))
    for is_sine in (columns % 2 == 0, columns < pairs):
        rates = np.nan_to_num(np.where(is_sine, if_sine, if_cosine))
        angles = np.arange(len(table))[:, None] * rates
        waves = np.where(is_sine, np.sin(angles), np.cos(angles))
        if close(table[1:], waves[1:], 2e-2) or _starts_with(embedding, waves):
            return Frequencies(rates, rates[is_sine][:pairs], rates[~is_sine][:pairs])
    return None


def _starts_with(embedding: Embedding, waves: Array) -> bool:
    """Whether the first columns are these waves and not the paper's, and every later pair is some sine and cosine.

    Frequencies that grow from column to column are soon lost in rounding, so only the first can be read.
    """
    table = embedding.table[0]
    first, papers = table[:, :4], embedding.papers_table[: len(table), :4]
    radii = np.hypot(table[:, 0:-1:2], table[:, 1::2])
    return close(radii, 1) and close(first, waves[:, :4], 2e-2) and not close(first, papers, 2e-2)


def _other_base(frequencies: Frequencies) -> float | None:
    """The base b for which pair i has the frequency 1/b^(2i/d_model), if it looks like a number that was typed.

    A wrong factor in the exponent changes b too, and must not be taken for another base. A factor of ½ makes it 100,
    a whole one a power of 10000, and any other a number that is not round.
    """
    sines, d_model = frequencies.of_sines, len(frequencies.by_column)
    if len(sines) < 2 or not 1e-9 < sines[1] < 1:
        return None
    base = float(sines[1]) ** (-d_model / 2)
    fits = close(sines, base ** (-2 * np.arange(len(sines)) / d_model), 1e-3)
    if not fits or not close(frequencies.of_cosines, sines, 2e-3):
        return None
    written = round(base) if base < 10000 else float(f"{base:.3g}")
    factor = log(base, 10000)
    is_factor = isclose(factor, 0.5, rel_tol=1e-4) or isclose(factor, round(factor), rel_tol=1e-4)
    return written if isclose(base, written, rel_tol=1e-4) and not is_factor else None


pe_concatenated = Cause(
    "pe-concatenated",
    "variant",
    summary="The sines fill one half of the width and the cosines the other, at the paper's frequencies or "
    "tensor2tensor's.",
    help="to match the paper, put sines in the even columns and cosines in the odd ones.",
    wrong="pe = torch.cat([angles.sin(), angles.cos()], dim=-1)",
    right="pe = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)",
)


def _in_halves(angles: Array) -> Array:
    return np.concatenate([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])], axis=-1)


pe_concatenated.deviation("positions", "puts the sines in one half and the cosines in the other", waves=_in_halves)
pe_concatenated.deviation(
    "positions",
    "puts the sines in one half and the cosines in the other, at tensor2tensor's frequencies",
    frequencies=lambda d: 10000.0 ** (-(np.arange(d) // 2) / (d // 2 - 1)),
    waves=_in_halves,
)


@pe_concatenated.recogniser(*TABLE_CLAUSES)
def _is_in_halves(embedding: Embedding) -> Sign | None:
    if (form := read_form(embedding)) and form.in_halves:
        return table_sign(embedding, embedding.table_place, form.says)
    return None


pe_reversed = Cause(
    "pe-reversed",
    "variant",
    summary="Positions count down, so that the last one is 0, as in Transformer-XL.",
    help="to match the paper, count positions from the first token.",
    wrong="pos = torch.arange(L - 1, -1, -1)",
    right="pos = torch.arange(L)",
)


@pe_reversed.recogniser(*TABLE_CLAUSES)
def _counts_down(embedding: Embedding) -> Sign | None:
    if (form := read_form(embedding)) and form.counts_down:
        return table_sign(embedding, embedding.table_place, form.says)
    return None


pe_zero_row = Cause(
    "pe-zero-row",
    "variant",
    summary="Position 0 gets a row of zeros, and every other position the paper's sinusoids.",
    help="to match the paper, fill row 0 too: its cosines are 1.",
    wrong="pe[1:, 1::2] = angles[1:].cos()",
    right="pe[:, 1::2] = angles.cos()",
)


@pe_zero_row.recogniser(*TABLE_CLAUSES)
def _starts_with_zeros(embedding: Embedding) -> Sign | None:
    if (form := read_form(embedding)) and form.has_zero_row and form.factor == 1:
        return table_sign(embedding, embedding.formula.cosines, form.says)
    return None


pe_scaled = Cause(
    "pe-scaled",
    "variant",
    summary="The paper's sinusoids are added with a factor below 1, which suits embeddings that start small.",
    help="to match the paper, add the sinusoids as they are.",
    wrong="x = x + 0.1 * self.pe[:L]",
    right="x = x + self.pe[:L]",
)


@pe_scaled.recogniser(*TABLE_CLAUSES)
def _is_scaled_down(embedding: Embedding) -> Sign | None:
    if (form := read_form(embedding)) and form.factor < 1:
        return table_sign(embedding, embedding.table_place, form.says)
    return None


pe_exponent = Cause(
    "pe-exponent",
    "fault",
    summary="The sinusoids' exponent is wrong: the index is doubled twice, or a pair's frequencies differ.",
    help="give columns 2i and 2i+1 the same angle, pos / 10000^(2i/d_model).",
    wrong="angles = pos / 10000 ** (2 * torch.arange(0, d_model, 2) / d_model)",
    right="angles = pos / 10000 ** (torch.arange(0, d_model, 2) / d_model)",
)
# Each takes the columns' numbers, and gives the n in their exponents n/d_model.
WRONG_EXPONENTS: dict[str, Map] = {
    "uses the exponent 4i/d_model": lambda column: 4 * (column // 2),
    "uses the exponent i/d_model": lambda column: column // 2,
    "gives column j the exponent 2j/d_model": lambda column: 2 * column,
    "gives column j the exponent j/d_model": lambda column: column,
}


def _frequencies(exponent: Map, d_model: int) -> Array:
    rates: Array = 10000.0 ** (-exponent(np.arange(d_model)) / d_model)
    return rates


for says, exponent in WRONG_EXPONENTS.items():
    pe_exponent.deviation(
        "positions",
        f"{says}; the paper gives columns 2i and 2i+1 the exponent 2i/d_model",
        frequencies=partial(_frequencies, exponent),
    )


@pe_exponent.recogniser(*TABLE_CLAUSES)
def _has_other_frequencies(embedding: Embedding) -> Sign | None:
    frequencies = _read_frequencies(embedding)
    if not frequencies or _other_base(frequencies):
        return None
    papers, formula = oracle.frequencies(embedding.d_model), embedding.formula
    if close(frequencies.by_column, papers, 1e-3):  # only row 0 is wrong
        return None
    if close(frequencies.of_sines, papers[1::2], 1e-3):
        place = formula.exponent_of_cosines
    elif close(frequencies.of_sines, papers[1::2] ** 2, 1e-3):
        place = formula.doubling
    else:
        place = formula.exponent
    found, wanted = (", ".join(f"{rate:.3g}" for rate in rates[:4]) for rates in (frequencies.by_column, papers))
    return table_sign(embedding, place, f"gives its first columns the frequencies {found}; the paper's are {wanted}.")


@pe_exponent.mend
def _count_pairs_of_columns(code: Code) -> Iterator[Edit]:
    """The sines and the cosines may each have a power of their own, and these are mended together."""
    powers = (part for part in code.in_function() if part.is_operation(ast.Pow) or part.is_call("pow", "power", "exp"))
    exponents = ((power.sides or power.arguments)[-1] for power in powers)
    parts = [p for each in exponents for p in _exponent_parts(each)]
    ranges = [part for part in code.in_function() if part.is_call("range", "arange") and len(part.arguments) == 3]
    if not ranges:
        yield code.together(_with_index_halved(part) for part in parts if _is_doubled(part))
    yield _without_doubling(parts)
    for divisor in (part.sides[1] for part in parts if part.is_operation(ast.Div)):
        yield from (divisor.becomes(columns.arguments[1]) for columns in ranges)


def _exponent_parts(exponent: Code) -> list[Code]:
    """The parts of an exponent, and those of the variables in it that are themselves computed."""
    values = (part.definition for part in exponent.parts() if part.is_variable)
    computed = (value for value in values if value and value.sides and value in exponent.in_function())
    return [part for each in (exponent, *computed) for part in each.parts()]


def _is_doubled(code: Code) -> bool:
    return code.is_operation(ast.Mult) and any(side.number in (2, -2) for side in code.sides)


def _two_and_index(doubled: Code) -> list[Code]:
    return sorted(doubled.sides, key=lambda side: side.number is None)


def _with_index_halved(doubled: Code) -> Edit:
    """The edit for an index that counts every column. The index stays in parentheses, so that it is rounded first."""
    index = _two_and_index(doubled)[1]
    return index.becomes(f"{index.term} // 2")


def _without_doubling(parts: list[Code]) -> Edit:
    """The edit for an index that already goes in steps of 2: drop its factor 2, and the + 1 for the cosines."""
    edit: Edit = ()
    for part in parts:
        if any(_is_doubled(outer) for outer in part.ancestors() if outer in parts):
            continue
        if _is_doubled(part):
            two, index = _two_and_index(part)
            index = _without_plus_one(index)
            edit += part.becomes(index if two.number == 2 else f"-{index.operand}")
        elif _without_plus_one(part) != part:
            edit += part.becomes(_without_plus_one(part))
    return edit


def _without_plus_one(index: Code) -> Code:
    return index.sides[0] if index.is_operation(ast.Add) and index.sides[1].number == 1 else index


pe_base = Cause(
    "pe-base",
    "fault",
    summary="The sinusoids' base is not 10000.",
    help="use 10000 as the base of the wavelengths.",
    wrong="angles = pos / 1000 ** (torch.arange(0, d_model, 2) / d_model)",
    right="angles = pos / 10000 ** (torch.arange(0, d_model, 2) / d_model)",
)
pe_base.family(
    "positions",
    lambda base: (
        f"uses the base {float(f'{base:.3g}'):.0f}, not 10000",
        {"frequencies": lambda d: base ** (-2 * (np.arange(d) // 2) / d)},
    ),
    low=2,
    high=1e10,
)


@pe_base.recogniser(*TABLE_CLAUSES)
def _has_other_base(embedding: Embedding) -> Sign | None:
    if (frequencies := _read_frequencies(embedding)) and (base := _other_base(frequencies)):
        return table_sign(embedding, embedding.formula.base, f"has sinusoids of base {base:.0f}, not 10000.")
    return None


@pe_base.mend
def _use_the_papers_base(code: Code) -> Iterator[Edit]:
    """A variable that has no other use is the user's setting for the base, so it is not replaced."""
    if code.number not in (None, 10000) or (code.is_variable and len(code.uses_of(str(code))) > 1):
        yield code.becomes("10000.0" if isinstance(code.number, float) else "10000")


@unexplained.recogniser(*TABLE_CLAUSES)
def _is_no_table_of_waves(embedding: Embedding) -> Sign:
    table = embedding.table[0]
    sines_are_right = close(table[:, 0::2], embedding.papers_table[: len(table), 0::2])
    has_no_cosines = sines_are_right and close(table[:, 1::2], table[:, 0:-1:2])
    what = "the odd columns hold sines, not cosines" if has_no_cosines else "they are not the paper's sinusoids"
    place = embedding.formula.cosines if sines_are_right else embedding.formula.sines
    return table_sign(embedding, place, f"first differs at the positions: {what}.")
