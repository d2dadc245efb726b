"""Causes in how a stack gets its positions. Those within a table of sinusoids are in `sinusoids`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.paper.tolerance import close
from attnspec.parts.embeddings import Embedding
from attnspec.parts.layers import Stack
from attnspec.parts.model import Resizable
from attnspec.parts.patches import Patches
from attnspec.result import Picture
from attnspec.subject import Part, Place

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

TABLE_CLAUSES = ("positions.sinusoids", "positions.linear")


def table_sign(embedding: Embedding, place: Place, says: str) -> Sign:
    """A sign that shows the table beside the paper's."""
    table = np.nan_to_num(embedding.table[0, :, :32])
    papers = embedding.papers_table[: len(table), :32]
    picture = Picture("positions by column", "positions", papers.tolist(), table.tolist())
    return Sign(place, says, picture, experiment=embedding.with_papers_table)


pe_not_added = Cause(
    "pe-not-added",
    "fault",
    summary="A stack gets no positions of any kind.",
    help="add the positional encoding to the embeddings of every stack.",
    wrong="x = self.embedding(tokens)\nself.positions(x)\n",
    right="x = self.embedding(tokens)\nx = self.positions(x)\n",
)
pe_not_added.deviation("positions", "returns its input with no positions added", add_positions=lambda x, pe: x)


@pe_not_added.recogniser("positions.added")
def _has_no_positions(embedding: Embedding) -> Sign:
    says = "gives a stack no positions, so it cannot tell the order of its tokens."
    return Sign(embedding.table_place, says, experiment=embedding.with_papers_table)


@pe_not_added.recogniser("patches.positions")
def _adds_no_positions(patches: Patches) -> Sign | None:
    if not patches.positions or patches.positions.is_added:
        return None
    return Sign(
        patches.positions.place, "gives its patches no positions, so it cannot tell where in the image each is."
    )


@pe_not_added.mend
def _keep_the_positions(code: Code) -> Iterator[Edit]:
    """Add positions only where the class has a module for them, since the model may take them in another way."""
    yield from code.results_kept()
    embedded = code.parent if code.parent.is_operation(ast.Mult) else code
    for name in (name for name in code.attributes if re.search(r"\.(\w*pos\w*|w?pe)$", name)):
        if code.attributes[name].built_as == "Embedding":
            places = (each for each in code.unused if each in code.variables)
            yield from (embedded.becomes(f"{embedded} + {name}({each})") for each in places if name in code.unused)
        elif code.attributes[name].built_as:
            yield embedded.becomes(f"{name}({embedded})")


pe_added_twice = Cause(
    "pe-added-twice",
    "fault",
    summary="The positions are added twice, as when both a model and its stack add them.",
    help="add the positional encoding once, to the embeddings.",
    wrong="x = self.encoder(self.positions(x))  # the encoder adds them too",
    right="x = self.encoder(x)",
)


@pe_added_twice.recogniser(*TABLE_CLAUSES)
def _adds_twice(embedding: Embedding) -> Sign | None:
    if len(embedding.sums) > 1 and embedding.adds(2 * embedding.papers_table):
        return table_sign(embedding, embedding.sums[-1], "adds the positions to vectors that have them already.")
    return None


pe_every_layer = Cause(
    "pe-every-layer",
    "variant",
    summary="A table is added again before every layer, as in the Universal Transformer. Its later values are not "
    "checked.",
    help="to match the paper, add the positions once, to the embeddings.",
    wrong="for layer in self.layers:\n    x = layer(x + self.pe[:L])\n",
    right="x = x + self.pe[:L]\nfor layer in self.layers:\n    x = layer(x)\n",
)


@pe_every_layer.recogniser("stack.chained", before=("residual-wrong-input",), alongside=True)
def _adds_them_between_layers(stack: Stack) -> list[Sign]:
    says = "adds positions again between its layers; only the first layer's were checked."
    return [Sign(output.place, says) for output in stack.outputs_that_are("given positions")]


pe_batch_axis = Cause(
    "pe-batch-axis",
    "fault",
    summary="Position is taken along the batch.",
    help="index the table by the sequence axis of the input.",
    wrong="x = x + self.pe[: x.size(0), None]  # x is (B, L, d_model)",
    right="x = x + self.pe[: x.size(1)]",
    defect=True,
)
pe_batch_axis.deviation(
    "positions", "takes position along the batch", add_positions=lambda x, pe: x + pe(len(x))[:, None]
)


@pe_batch_axis.recogniser(*TABLE_CLAUSES)
def _varies_by_sample_only(embedding: Embedding) -> Sign | None:
    table = embedding.table
    if close(table, np.broadcast_to(table[:, :1], table.shape)) and not close(table[0], table[-1]):
        attention = embedding.attention_at()
        other = f"the attention at {attention.cited}" if attention else "its input"
        says = f"takes positions along the axis that is the batch to {other}: a sample's tokens all get one."
        return table_sign(embedding, embedding.table_place, says)
    return None


pe_learned = Cause(
    "pe-learned",
    "variant",
    summary="Positions are a learned table. The paper tried this too (Table 3, row E).",
    help="to match the paper's base model, add fixed sinusoids.",
    wrong="self.positions = nn.Embedding(max_length, d_model)",
    right='self.register_buffer("pe", sinusoids(max_length, d_model))',
)


@pe_learned.recogniser(*TABLE_CLAUSES)
def _is_learned(embedding: Embedding) -> Sign | None:
    return table_sign(embedding, embedding.table_place, "learns its positions.") if embedding.learned else None


pe_not_buffer = Cause(
    "pe-not-buffer",
    "hazard",
    summary="The position table is a plain attribute, so .to() leaves it on its old device and type.",
    help="keep the table with register_buffer.",
    wrong="self.pe = pe",
    right='self.register_buffer("pe", pe, persistent=False)',
)


@pe_not_buffer.recogniser("positions.buffer")
def _is_plain_attribute(embedding: Embedding) -> Sign:
    says = "keeps its table as a plain attribute, which `.to(device)` leaves behind."
    return Sign(embedding.plain_attribute or embedding.place, says)


pe_odd_width = Cause(
    "pe-odd-width",
    "hazard",
    summary="The sinusoids raise when d_model is odd.",
    help="give the cosines one column fewer when d_model is odd, or refuse odd widths.",
    wrong="pe[:, 1::2] = angles.cos()",
    right="pe[:, 1::2] = angles[:, : d_model // 2].cos()",
)


@pe_odd_width.recogniser("positions.odd-width")
def _fails_at_odd_width(resizable: Resizable) -> Sign | None:
    failure = resizable.failure(replace(resizable.sizes, d_model=resizable.sizes.d_model + 1))
    return Sign(failure.place, f"fails when d_model is odd: {failure.text}") if failure else None


@pe_odd_width.recogniser("function.odd-width")
def _function_needs_an_even_width(function: Part) -> Sign:
    return Sign(function.place, "fails when d_model is 7.", unless=ANY_FAULT)
