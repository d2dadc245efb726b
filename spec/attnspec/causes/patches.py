"""Causes in how images and frames become a sequence."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.positions import TABLE_CLAUSES, pe_batch_axis, table_sign
from attnspec.paper.oracle import Array
from attnspec.paper.tolerance import close, same
from attnspec.parts.embeddings import Embedding
from attnspec.parts.patches import Cut, Patches

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

patches_scrambled = Cause(
    "patches-scrambled",
    "fault",
    summary="A reshape cuts an image, or a convolution's result, into pieces that are no regions of it.",
    help="bring the axes that count the patches to the front with permute or transpose, and reshape after that.",
    wrong="x = images.reshape(B, C, H // P, P, W // P, P)\nx = x.reshape(B, -1, C * P * P)\n",
    right="x = images.reshape(B, C, H // P, P, W // P, P).permute(0, 2, 4, 1, 3, 5)\nx = x.reshape(B, -1, C * P * P)\n",
    defect=True,
)


@patches_scrambled.recogniser("patches.regions")
def _cuts_across_regions(patches: Patches) -> Iterator[Sign]:
    for cut in patches.cuts:
        if cut.scattered_rows.any():
            yield Sign(cut.place, f"makes its positions of no one region: {_first_scattered_row(cut)}.")


def _first_scattered_row(cut: Cut) -> str:
    sample, position = np.argwhere(cut.scattered_rows)[0]
    origins = cut.origins[sample, position]
    axes = ("samples", "channels", "rows", "columns") if len(cut.shape) == 4 else ("samples", "channels", "steps")
    counts = [len(set(index)) for index in origins.T]
    spans = [f"{count} of {size} {axis}" for count, size, axis in zip(counts, cut.shape, axes, strict=False)]
    if (origins[:, 0] == sample).all():
        del spans[0]
    return f"position {position} of sample {sample} takes its {len(origins)} numbers from {', '.join(spans)}"


@patches_scrambled.mend
def _move_the_channels_by_transposing(code: Code) -> Iterator[Edit]:
    """Transpose a convolution's output, which is either a grid of patches or has the frames on its third axis."""
    if code.is_call("view", "reshape"):
        yield code.called_as("flatten(2).transpose(1, 2)")
        yield code.arguments[0].becomes(f"{code.arguments[0].operand}.transpose(1, 2)") + code.renamed("reshape")


pe_shared = Cause(
    "pe-shared",
    "fault",
    summary="Several patches, or all of them, get one and the same position.",
    help="give the table a row for each patch, and add each row to its own patch.",
    wrong="self.positions = nn.Parameter(torch.zeros(1, 1, d_model))",
    right="self.positions = nn.Parameter(torch.zeros(1, patches + 1, d_model))",
    explains=("unexplained",),
)


@pe_shared.recogniser("patches.positions")
def _repeats_a_position(patches: Patches) -> Sign | None:
    if not (positions := patches.positions) or not positions.is_added:
        return None
    count = positions.table.shape[1]
    gets = "one position for all" if positions.distinct == 1 else f"only {positions.distinct} different positions for"
    says = f"has {gets} its {count} patches; the table is added at {positions.place.cited}."
    return Sign(positions.made_at(), says, unless=(pe_batch_axis.name,))


pe_per_sample = Cause(
    "pe-per-sample",
    "fault",
    summary="The position table or the class token has a batch axis, so each place in the batch learns its own.",
    help="give it a first axis of 1, and broadcast or expand that over the batch.",
    wrong="self.positions = nn.Parameter(torch.zeros(batch_size, patches, d_model))",
    right="self.positions = nn.Parameter(torch.zeros(1, patches, d_model))",
    defect=True,
    explains=("length-hard-coded",),
)


@pe_per_sample.recogniser("patches.same-positions")
def _has_a_table_for_each_sample(patches: Patches) -> Sign | None:
    if not (positions := patches.positions):
        return None
    says = "has a row of this for each sample, so an image's output depends on where it stands in the batch."
    return Sign(positions.made_at(), says, unless=(pe_batch_axis.name,))


@pe_per_sample.mend
def _have_one_table_for_all(code: Code) -> Iterator[Edit]:
    tables = (part for part in code.parts() if part.is_call("zeros", "randn", "rand", "empty"))
    yield from (table.arguments[0].becomes(1) for table in tables if len(table.arguments) > 2)


pe_grid = Cause(
    "pe-grid",
    "variant",
    summary="Half of the sinusoids count the rows of a grid, and half its columns. Their frequencies are not checked.",
    help="keep it for images; the paper counts positions along one axis.",
    wrong="pe = torch.cat([sinusoids(columns, d_model // 2), sinusoids(rows, d_model // 2)], dim=-1)",
    right="pe = sinusoids(positions, d_model)",
)


@pe_grid.recogniser(*TABLE_CLAUSES, before=("pe-exponent",))
def _counts_rows_and_columns(embedding: Embedding) -> Sign | None:
    table = embedding.table[0]
    without_class_tokens = (table[count:] for count in range(3) if len(table) > count + 3)
    if same(table, embedding.table[-1]) and any(map(_is_a_grid_of_waves, without_class_tokens)):
        return table_sign(embedding, embedding.table_place, "has sinusoids for the rows and the columns of a grid.")
    return None


def _is_a_grid_of_waves(table: Array) -> bool:
    """Whether half of the features count a grid's rows, and half its columns. The grid may have only one row."""
    length, width = table.shape
    if not close(np.square(table).sum(-1), width / 2, 1e-3):  # sin² + cos² = 1 for each pair of features
        return False
    for columns in (count for count in range(2, length + 1) if length % count == 0):
        cells = table.reshape(-1, columns, width)
        of_row, of_column = (cells == cells[:, :1]).all((0, 1)), (cells == cells[:1]).all((0, 1))
        if (of_row | of_column).all() and (~of_row).sum() <= width / 2 and (~of_column).sum() <= width / 2:
            return bool((~of_row).sum() > width / 4)
    return False


samples_mixed = Cause(
    "samples-mixed",
    "fault",
    summary="A step outside the attention takes the batch for the sequence, so one sample's output depends on others.",
    help="pool, pick or normalise along the positions of each sample, and not along the batch.",
    wrong="logits = self.head(x[0])  # x is (B, L, d_model)",
    right="logits = self.head(x[:, 0])",
    defect=True,
)


@samples_mixed.recogniser("patches.samples")
def _mixes_samples(patches: Patches) -> Sign | None:
    if not (measured := patches.by_other_samples()):
        return None
    place, moved = measured
    if np.isinf(moved):
        return Sign(
            place, "takes the batch for the sequence: its output has a row for each position.", unless=ANY_FAULT
        )
    return Sign(place, f"lets the other samples move a sample's output by {moved:.2g} of its size.", unless=ANY_FAULT)


@samples_mixed.mend
def _pool_over_the_positions(code: Code) -> Iterator[Edit]:
    """Change the axis only at the end of the model, where no other axis can have been meant."""
    if isinstance(code.statement.node, ast.Return):
        if isinstance(code.node, ast.Subscript) and (index := code.at(code.node.slice)).number is not None:
            yield code.becomes(f"{code.inner.operand}[:, {index}]")
        elif code.is_call("mean") and (axis := code.argument(1, "dim")) and axis.number == 0:
            yield axis.becomes(1)
