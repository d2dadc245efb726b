"""Causes in how heads are split and joined."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from attnspec.causes.attention_witnesses import in_another_order
from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.module_code import unused_attributes
from attnspec.causes.size_code import head_counts
from attnspec.causes.watched_signs import changing_in_the_real_pass
from attnspec.paper import oracle
from attnspec.paper.oracle import Array, Steps
from attnspec.parts.attention import Attention
from attnspec.parts.projections import Projection
from attnspec.parts.watched import Batch

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


def _wrongly_split(attention: Attention) -> tuple[Projection, Array]:
    """The projection to blame, K or V before Q, and the (sample, position) of each row of its first head."""
    q, k, v = attention.projections
    wrong = next(p for p in (k, v, q) if not p.is_split)
    return wrong, wrong.positions[0, 0] if wrong is q else wrong.positions[0, 0, 0]


def _reshape_arguments(code: Code) -> list[Code]:
    """The tensor and the sizes, for a `view` or a `reshape`."""
    return code.arguments if code.is_call("view", "reshape") else []


def _transposition_after(code: Code) -> Code | None:
    call = code.parent.parent
    return call if call.is_call("transpose", "permute") and call.arguments[0] == code else None


attention_batch_axis = Cause(
    "attention-batch-axis",
    "fault",
    summary="Attention runs across the samples of a batch, not across positions.",
    help="make the data and the attention agree on which axis is the batch.",
    wrong="self.attention = nn.MultiheadAttention(d_model, h)  # takes (L, B, d_model)\n"
    "out, _ = self.attention(x, x, x)  # x is (B, L, d_model)\n",
    right="self.attention = nn.MultiheadAttention(d_model, h, batch_first=True)\nout, _ = self.attention(x, x, x)\n",
    defect=True,
)


@attention_batch_axis.recogniser("heads.split")
def _attends_across_samples(attention: Attention) -> Iterator[Sign]:
    samples, positions = attention.projections[1].positions[0, 0, 0].T
    if len(samples) > 1 and samples.tolist() == list(range(attention.sizes.B)) and len(set(positions)) == 1:
        says = "attends across the samples of the batch: a query's keys are the same position of every sample."
        places = attention.places
        if places.data.file and places.data != places.layout:
            says += f" Its input, from {places.data.cited}, has the batch on the other axis."
        if (built := places.built()) not in (places.layout, places.product):
            says += f" It is built at {built.cited}."
        yield Sign(places.layout, says, experiment=in_another_order(attention))


@attention_batch_axis.recogniser("batch.samples")
def _attends_along_the_batch(batch: Batch) -> Sign | None:
    sight = batch.sight
    if not sight or not sight.is_along_the_batch:
        return None
    says = (
        f"attends along the batch: position {sight.position} sees that position of {sight.other_samples} other "
        "samples, and nothing else of its own. The layers take batch and time in the other order than the data has."
    )
    return Sign(sight.attention_at, says, experiment=changing_in_the_real_pass("the other samples", sight.moved))


groups_mix_positions = Cause(
    "groups-mix-positions",
    "fault",
    summary="The repeat that gives each query head its group's K or V mixes positions with heads.",
    help="repeat along the axis of the heads, or along a new axis right after it.",
    wrong="k = k[:, :, :, None].expand(B, groups, L, n, d_k).reshape(B, groups * n, L, d_k)",
    right="k = k[:, :, None].expand(B, groups, n, L, d_k).reshape(B, groups * n, L, d_k)",
    defect=True,
)


@groups_mix_positions.recogniser("heads.split")
def _repeats_along_the_positions(attention: Attention) -> Iterator[Sign]:
    wrong, rows = _wrongly_split(attention)
    if wrong.places.repeat and attention.projections[0].is_split and wrong.is_split_before_repeat():
        measured = f"the first head's rows of {wrong.name} come from positions {rows[:8, 1].tolist()}"
        says = f"mixes positions with heads when it repeats a group: {measured}."
        yield Sign(wrong.places.repeat, says, experiment=in_another_order(attention))


def _repeat_after_positions(groups: Array, h: int) -> Array:
    batch, count, length, width = groups.shape
    return np.repeat(groups[:, :, :, None], h // count, axis=3).reshape(batch, h, length, width)


groups_mix_positions.deviation(
    "groups",
    "repeats each position, and reshapes that into heads",
    share_keys=_repeat_after_positions,
    share_values=_repeat_after_positions,
)


@groups_mix_positions.mend
def _repeat_along_the_heads(code: Code) -> Iterator[Edit]:
    if code.is_call("repeat_interleave") and (axis := code.argument(2, "dim")):
        yield from (axis.becomes(other) for other in (1, 2))


heads_split = Cause(
    "heads-split",
    "fault",
    summary="The split into heads mixes positions with heads.",
    help="split the last axis into (h, d_k) first, then transpose.",
    wrong="q = q.view(B, h, L, d_k)",
    right="q = q.view(B, L, h, d_k).transpose(1, 2)",
    defect=True,
)


@heads_split.recogniser("heads.split")
def _scrambles_rows(attention: Attention) -> Iterator[Sign]:
    wrong, rows = _wrongly_split(attention)
    if (rows < 0).any():  # a row that is made of several positions
        return
    positions = rows[:, 1].tolist()
    measured = f"the first head's rows of {wrong.name} come from positions {positions[:8]}"
    if positions == list(range(len(rows))):
        measured = f"a head's {wrong.name} is another's in places"
    first = next(p for p in attention.projections if not p.is_split)
    says = f"mixes positions with heads when it splits: {measured}."
    yield Sign(first.places.split, says, experiment=in_another_order(attention))


heads_split.deviation(
    "heads",
    "reshapes straight to (B, h, L, d_k), which mixes positions with heads",
    split=lambda x, h: x.reshape(len(x), h, x.shape[1], -1),
)


@heads_split.mend
def _split_and_then_transpose(code: Code) -> Iterator[Edit]:
    """Q, K and V are often split alike, each on a line of its own."""
    view = next((part for part in code.upstream() if len(_reshape_arguments(part)) > 3), None)
    if not view:
        return
    alike = [part for part in view.in_function() if _head_count_in_each_size(part) == _head_count_in_each_size(view)]
    for views in (alike, [view]):
        for split in (_with_heads_unfolded, _with_heads_after_positions, _with_heads_transposed):
            yield view.together(map(split, views))


def _head_count_in_each_size(code: Code) -> list[str | None]:
    """For each size of a reshape, the name for the number of heads that it holds, or None."""
    counts = head_counts(code) if _reshape_arguments(code) else []
    return [next((str(p) for p in size.parts() if str(p) in counts), None) for size in _reshape_arguments(code)[1:]]


def _with_heads_after_positions(view: Code) -> Edit:
    """The edit for `view(B, h, L, d_k)`, which has the heads before the positions."""
    _, *sizes = _reshape_arguments(view)
    if _head_count_in_each_size(view)[-2] or _transposition_after(view):
        return ()
    return sizes[-3].swapped_with(sizes[-2]) + view.followed_by(f".transpose({len(sizes) - 3}, {len(sizes) - 2})")


def _with_heads_unfolded(view: Code) -> Edit:
    """The edit for `view(B * h, -1, d_k)`, which has the heads folded into the batch."""
    _, folded, *rest = _reshape_arguments(view)
    if len(rest) != 2 or not folded.is_operation(ast.Mult):
        return ()
    batch, heads = sorted(folded.sides, key=lambda side: str(side) in head_counts(view))
    unfolded = folded.becomes(batch) + rest[0].followed_by(f", {heads}")
    return unfolded + view.followed_by(".transpose(1, 2).flatten(0, 1)")


def _with_heads_transposed(view: Code) -> Edit:
    """The edit for `view(B, L, h, d_k)` that is followed by a wrong transposition, or by none."""
    if wrong := _transposition_after(view):
        return wrong.called_as("transpose(1, 2)")
    return view.followed_by(".transpose(1, 2)")


heads_share_projection = Cause(
    "heads-share-projection",
    "fault",
    summary="The input is sliced first, and every head uses the same small matrix.",
    help="project the whole d_model vector, then split it into heads.",
    wrong="self.w_q = nn.Linear(d_k, d_k)\nq = self.w_q(x.view(B, L, h, d_k))\n",
    right="self.w_q = nn.Linear(d_model, h * d_k)\nq = self.w_q(x).view(B, L, h, d_k)\n",
    published="the grouped projections of SqueezeBERT",
)


@heads_share_projection.recogniser("heads.own-matrices")
def _splits_before_projecting(attention: Attention) -> Iterator[Sign]:
    if maps := [p.places.map for p in attention.projections if not p.reads_whole_width]:
        says = "cuts its input into heads before projecting it, so each head sees only a slice of d_model."
        yield Sign(min(maps, key=lambda place: place.line or 0), says)


@heads_share_projection.recogniser("heads.own-matrices")
def _repeats_a_head(attention: Attention) -> Iterator[Sign]:
    q, h = attention.projections[0], attention.sizes.h
    if q.distinct_heads < h:
        yield Sign(q.places.built(), f"has {h} heads but {q.distinct_heads} different W^Q.", is_never_meant=True)


def _one_matrix_for_all(x: Array, w: Array, b: Array, h: int, steps: Steps) -> Array:
    sliced = steps.split(x, h)
    width = sliced.shape[-1]
    return steps.project(sliced, w[:width, :width], b[:width])


heads_share_projection.deviation(
    "heads", "slices its input into heads that share one matrix", heads=_one_matrix_for_all
)


grouped_query = Cause(
    "grouped-query",
    "variant",
    summary="Several query heads share one head of keys and values.",
    help="to match the paper, give every head its own keys and values.",
    wrong="self.w_k = nn.Linear(d_model, groups * d_k)",
    right="self.w_k = nn.Linear(d_model, h * d_k)",
)


@grouped_query.recogniser("heads.own-matrices")
def _shares_keys_and_values(attention: Attention) -> Iterator[Sign]:
    _, k, v = attention.projections
    if k.distinct_heads == v.distinct_heads:
        yield Sign(k.places.map, f"shares {k.distinct_heads} keys and values among {attention.sizes.h} query heads.")


groups_differ = Cause(
    "groups-differ",
    "fault",
    summary="K and V are repeated in different orders, so a query head weighs one group's values by another's keys.",
    help="repeat the keys and the values in the same way.",
    wrong="k, v = k.repeat_interleave(n, dim=1), v.repeat(1, n, 1, 1)",
    right="k, v = k.repeat_interleave(n, dim=1), v.repeat_interleave(n, dim=1)",
    defect=True,
)


@groups_differ.recogniser("heads.groups")
def _repeats_k_and_v_differently(attention: Attention) -> Sign:
    """Either order of the groups is right. Most code gives neighbours one group, so the other order is blamed."""
    _, k, v = attention.projections
    odd = v if list(k.groups) == sorted(k.groups) else k
    says = f"gives its query heads the keys of groups {list(k.groups)}, and the values of groups {list(v.groups)}."
    return Sign(odd.places.repeat or odd.places.split, says)


groups_differ.deviation("groups", "tiles its keys and repeats its values", share_keys=oracle.tile_groups)
groups_differ.deviation("groups", "repeats its keys and tiles its values", share_values=oracle.tile_groups)


@groups_differ.mend
def _repeat_each_head_in_its_place(code: Code) -> Iterator[Edit]:
    for axis, times in enumerate(code.arguments[1:] if code.is_call("repeat") else ()):
        if times.number != 1:
            yield code.called_as(f"repeat_interleave({times}, dim={axis})")


heads_merge = Cause(
    "heads-merge",
    "fault",
    summary="The concatenation of the heads mixes positions with heads.",
    help="transpose the heads back beside the features before reshaping.",
    wrong="out = heads.reshape(B, L, h * d_v)  # heads is (B, h, L, d_v)",
    right="out = heads.transpose(1, 2).reshape(B, L, h * d_v)",
    defect=True,
    explains=("output-projection-missing",),
)


@heads_merge.recogniser("heads.concat")
def _scrambles_the_output(attention: Attention) -> Iterator[Sign]:
    says = "mixes positions with heads when it joins them: an output position is not made of its own heads, in order."
    yield Sign(attention.places.merge, says, experiment=in_another_order(attention))


heads_merge.deviation(
    "heads",
    "reshapes (B, h, L, d_v) straight to (B, L, h·d_v), which mixes positions with heads",
    merge=lambda heads: heads.reshape(len(heads), heads.shape[2], -1),
)


@heads_merge.mend
def _transpose_and_then_join(code: Code) -> Iterator[Edit]:
    if not _reshape_arguments(code):
        return
    heads = _reshape_arguments(code)[0]
    # `view` raises on a transposed tensor, unless that has been made contiguous.
    as_reshape = () if heads.is_call("contiguous") else code.renamed("reshape")
    heads = heads.arguments[0] if heads.is_call("contiguous") else heads
    if heads.is_call("stack"):
        yield code.becomes(f"{code.spelt('torch.cat')}({heads.arguments[0]}, dim=-1)")
    elif heads.is_call("transpose", "permute"):
        yield heads.called_as("transpose(1, 2)")
    else:
        yield from code.results_kept()
        unfolded = [f"unflatten(0, (-1, {count})).transpose(1, 2)" for count in head_counts(code)[:1]]
        steps = ["transpose(1, 2)", "transpose(0, 1)"]
        is_folded = any(part.is_call("bmm") for part in heads.upstream())
        for step in unfolded + steps if is_folded else steps + unfolded:
            yield heads.becomes(f"{heads.operand}.{step}") + as_reshape


output_projection_missing = Cause(
    "output-projection-missing",
    "fault",
    summary="There is no W^O, in the attention or in the layer around it.",
    help="pass the concatenated heads through a linear map to d_model.",
    wrong="return heads.transpose(1, 2).reshape(B, L, h * d_v)",
    right="return self.w_o(heads.transpose(1, 2).reshape(B, L, h * d_v))",
)


@output_projection_missing.recogniser("heads.output")
def _has_no_w_o(attention: Attention) -> Iterator[Sign]:
    if not attention.joining.has_w_o:
        yield Sign(attention.places.output, f"has {attention.sizes.h} heads and no W^O to combine them.")


output_projection_missing.deviation("heads", "returns the concatenated heads without W^O", output=lambda x, w, b: x)


@output_projection_missing.mend
def _use_the_map_that_is_left_over(code: Code) -> Iterator[Edit]:
    spares = (name for name, place in unused_attributes(code).items() if place.built_as == "Linear")
    yield from (
        code.becomes(f"{name}({code})") for name in spares if _reshape_arguments(code) or code.is_call("flatten", "cat")
    )


@unexplained.recogniser("heads.split")
def _mixes_positions_in_a_row(attention: Attention) -> Iterator[Sign]:
    wrong, _ = _wrongly_split(attention)
    yield Sign(wrong.places.change, f"first differs at the projections: a row of {wrong.name} mixes positions.")


@unexplained.recogniser("heads.own-matrices")
def _groups_k_and_v_unequally(attention: Attention) -> Iterator[Sign]:
    h, keys, values = attention.sizes.h, *(p.distinct_heads for p in attention.projections[1:])
    place = attention.places.mix if values < h else attention.places.product
    says = f"first differs at the heads: {h} of them have {keys} keys and {values} values."
    yield Sign(place, says, unless=("rope-axis", "groups-mix-positions", "heads-split"))


@unexplained.recogniser("heads.output")
def _shares_rows_of_w_o(attention: Attention) -> Iterator[Sign]:
    says = "first differs at the concatenation: the heads do not each have their own rows of W^O."
    yield Sign(attention.places.merge, says, unless=("heads-merge",))
