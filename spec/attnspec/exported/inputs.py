"""What each input of a graph is for, and the calls that its declared shapes allow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Literal

import torch

from attnspec.bind import names
from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.signatures import Argument
from attnspec.exported.files import BadGraph
from attnspec.exported.model import Input, OnnxModel
from attnspec.exported.steps import Step
from attnspec.paper.cases import FRAMES, MASKS, SOURCE_SIDE, TOKENS, Sizes, case

Role = Literal["ids", "vectors", "heads", "images", "mask", "positions", "segments", "cache", "zeros"]
_LAYOUTS = {
    USUAL_LAYOUT: "{}",
    "time-first": "{}.transpose(0, 1)",
    "unbatched": "{}[0]",
    "channels last": "{}.permute(0, 2, 3, 1)",
    "heads after positions": "{}.transpose(1, 2)",
}
_IMAGE_SIZES = Sizes(H=224, W=224)  # a graph for images of any size has a table of positions for just one
_KEEP_IDS = "Cast Clip Expand Flatten Identity Reshape Slice Squeeze Transpose Unsqueeze Where".split()
_TAKE_CHANNELS_FIRST = ("BatchNormalization", "Conv", "GroupNorm", "GroupNormalization")
_TAKE_IDS_AT = {"Gather": 1, "GatherND": 1, "OneHot": 0, "EmbedLayerNormalization": 0}
# By their number of axes, and then the likeliest first. The last are for a graph that takes one sample.
_OF_THE_TARGET = [
    *("lengths", "keep", "causal", "keep[:, None]", "mask", "causal[None]"),
    *("keep[:, None, None]", "mask[:, None]", "causal[None, None]", "keep[0]", "mask[0]"),
]
_OF_THE_SOURCE = [
    *("source_lengths", "source_keep", "source_keep[:, None]", "memory_mask"),
    *("source_keep[:, None, None]", "memory_mask[:, None]", "source_keep[0]", "memory_mask[0]"),
]
IN_AN_ADAPTER = "Write the call in an adapter: see docs/onnx.md."


@dataclass(frozen=True)
class Call:
    plan: Plan
    sizes: Sizes
    has_cache: bool


def calls(model: OnnxModel) -> list[Call]:
    """The likeliest first. Raises BadGraph if there is none."""
    roles = _roles(model)
    is_convolved = any(_is_convolved(each.name, model.body.steps) for each in roles)
    found: list[Call] = []
    for given, layout in product(_assignments(roles), _LAYOUTS):
        found += filter(None, (_call(roles, given, layout, sizes) for sizes in _sizes(given, layout, is_convolved)))
    if not found:
        listed = ", ".join(map(str, model.inputs)) or "nothing"
        raise BadGraph(f"takes {listed}, and attnspec knows no call with those shapes. {IN_AN_ADAPTER}")
    return found


def _roles(model: OnnxModel) -> dict[Input, Role]:
    steps = model.body.every_step()
    roles = {each: role for each in model.inputs if (role := _evident_role(each, steps))}
    real = [each for each in model.inputs if each not in roles and each.dtype.is_floating_point]
    rank, role = _form_of_vectors([len(each.dims) for each in real], has_ids="ids" in roles.values())
    roles |= dict.fromkeys([each for each in real if len(each.dims) == rank][:3], role)
    return {each: roles.get(each, "mask") for each in model.inputs}


def _form_of_vectors(ranks: list[int], has_ids: bool) -> tuple[int, Role]:
    """From the numbers of axes of the floating-point inputs. With two, an input is one sequence without a batch."""
    if has_ids or 3 in ranks:
        return 3, "vectors"
    if 4 in ranks:
        return 4, "heads" if ranks.count(4) > 1 else "images"
    return 2, "vectors"


def _evident_role(declared: Input, steps: list[Step]) -> Role | None:
    named = names.meaning_in_call(declared.name)
    if not declared.dims or (declared.dims == (1,) and not names.says_lengths(declared.name)):
        return "zeros"
    if declared.dtype.is_floating_point and len(declared.dims) > 3 and names.is_about_a_cache(declared.name):
        return "cache"
    if named in ("positions", "segments") and not declared.dtype.is_floating_point:
        return "positions" if named == "positions" else "segments"
    if len(declared.dims) < 3 and not names.says_mask(declared.name) and _is_looked_up(declared.name, steps):
        return "ids"
    return "mask" if names.is_a_mask(declared.name) else None


def _is_looked_up(name: str, steps: list[Step]) -> bool:
    holders = {name}
    for step in steps:
        if step.op in _TAKE_IDS_AT and not holders.isdisjoint(step.inputs[_TAKE_IDS_AT[step.op] :][:1]):
            return True
        kept = step.inputs[1:] if step.op == "Where" else step.inputs[:1]
        if step.op in _KEEP_IDS and not holders.isdisjoint(kept):
            holders.update(step.outputs)
    return False


def _is_convolved(name: str, steps: list[Step]) -> bool:
    return any(step.op in _TAKE_CHANNELS_FIRST and name in step.inputs[:1] for step in steps)


def _assignments(roles: dict[Input, Role]) -> Iterator[dict[Input, str]]:
    """Which of the fixed cases' sequences each input gets. Ids that get none are taken for segments."""
    takers = [each for each in roles if roles[each] in ("vectors", "heads", "images")]
    ids = [each for each in roles if roles[each] == "ids"]
    if ids and takers:
        yield {ids[0]: "tokens", takers[0]: "memory"}
        yield {ids[0]: "tokens", takers[0]: "source_frames"}
    elif ids:
        yield from _orders(ids[:2], ("source", "tokens")) if len(ids) > 1 else ()
        yield {ids[0]: "tokens"}
    elif "images" in roles.values():
        yield {takers[0]: "images"}
    elif "heads" in roles.values():
        yield from _orders(takers, ("q", "k", "v")) if len(takers) == 3 else ()
    elif takers:
        yield from _orders(takers, ("x", "memory", "values")[: len(takers)])
        if len(takers) == 3:
            yield dict.fromkeys(takers, "x")


def _orders(takers: list[Input], sequences: tuple[str, ...]) -> Iterator[dict[Input, str]]:
    """Those that agree with the names come first."""

    def agreement(order: tuple[str, ...]) -> int:
        sides = (names.side(each.name) for each in takers)
        pairs = zip(sides, order, strict=True)
        return sum((side in ("source", "key", "value")) == (name in SOURCE_SIDE) for side, name in pairs if side)

    orders = sorted(permutations(sequences), key=agreement, reverse=True)
    return (dict(zip(takers, order, strict=True)) for order in orders)


def _call(roles: dict[Input, Role], given: dict[Input, str], layout: str, sizes: Sizes) -> Call | None:
    arguments = {each: Argument("module", each.name, required=True, positional=True) for each in roles}
    texts = {each: _text(each, role, given, layout, sizes) for each, role in roles.items()}
    masks = tuple(
        arguments[each] for each, role in roles.items() if role == "mask" and not _is_conventional(each, given)
    )
    values = {arguments[each]: text for each, text in texts.items()}
    plan = Plan(("module",), layout, values, {arguments[each]: name for each, name in given.items()}, masks, (), {})
    return Call(plan, sizes, "cache" in roles.values()) if all(texts.values()) else None


def _is_conventional(mask: Input, given: dict[Input, str]) -> bool:
    """In Hugging Face's `attention_mask`, 1 keeps a key. No other reading of it may excuse a fault."""
    is_of_integers = mask.dtype in (torch.int32, torch.int64)
    return mask.name == "attention_mask" and is_of_integers and len(mask.dims) == 2 and len(given) == 1


def _axes(sequence: str, layout: str) -> list[str]:
    """The size that each of its axes has. None, if it cannot be in this layout."""
    length = "S" if sequence in SOURCE_SIDE else "L"
    if sequence == "images":
        return {USUAL_LAYOUT: ["B", "C", "H", "W"], "channels last": ["B", "H", "W", "C"]}.get(layout, [])
    if sequence in ("q", "k", "v"):
        width = "d_v" if sequence == "v" else "d_k"
        orders = {USUAL_LAYOUT: ["B", "h", length, width], "heads after positions": ["B", length, "h", width]}
        return orders.get(layout, [])
    leading = {USUAL_LAYOUT: ["B", length], "time-first": [length, "B"], "unbatched": [length]}.get(layout, [])
    return [*leading, "F" if sequence in FRAMES else "d_model"] if leading and sequence not in TOKENS else leading


def _sizes(given: dict[Input, str], layout: str, is_convolved: bool) -> Iterator[Sizes]:
    """Those that the declared shapes allow. A graph may need equal lengths and not say so."""
    fixed, symbols = {"B": 1} if layout == "unbatched" else {}, {}
    for declared, sequence in given.items():
        if len(axes := _axes(sequence, layout)) != len(declared.dims):
            return
        for axis, dim in zip(axes, declared.dims, strict=True):
            if isinstance(dim, int):
                fixed[axis] = max(dim, fixed.get(axis, 0))  # a narrower sequence is cut from the widest
            elif axis in ("L", "S") and "batch" in dim.lower():
                return
            else:
                symbols[axis] = dim
    sizes = replace(_IMAGE_SIZES if "images" in given.values() else Sizes(), **fixed)
    if "B" not in fixed:
        sizes = replace(sizes, B=next(batch for batch in (3, 2, 4) if batch not in (sizes.L, sizes.S)))
    if min(sizes.L, sizes.S) < 2 or not all(fixed.values()):
        return
    if "images" in given.values() and not _is_an_image(sizes, layout, "C" in fixed, is_convolved):
        return
    if not symbols.get("S") or symbols["S"] != symbols.get("L"):
        yield sizes
    if "S" in symbols:
        yield replace(sizes, S=sizes.L)


def _is_an_image(sizes: Sizes, layout: str, has_fixed_channels: bool, is_convolved: bool) -> bool:
    """A graph runs in either layout. Unless its first step tells which axis has the channels, only the shape can."""
    if is_convolved:
        return layout == USUAL_LAYOUT
    is_a_guess = layout != USUAL_LAYOUT and not has_fixed_channels
    return not is_a_guess and min(sizes.H, sizes.W) > sizes.C and (sizes.C <= 4 or sizes.H == sizes.W)


def _text(declared: Input, role: Role, given: dict[Input, str], layout: str, sizes: Sizes) -> str | None:
    """The expression that is passed for an input."""
    form = _LAYOUTS[layout]
    main = next(name for name in given.values() if name not in SOURCE_SIDE)
    if declared in given:
        width = declared.dims[-1]
        is_narrow = role == "vectors" and isinstance(width, int) and width < sizes.d_model
        return form.format(f"{given[declared]}[..., :{width}]" if is_narrow else given[declared])
    if role == "mask":
        return _mask(declared, given, layout, sizes)
    if role == "cache":
        return _empty_cache(declared, main)
    if role == "zeros":
        return f"torch.zeros({[dim if isinstance(dim, int) else 1 for dim in declared.dims]})"
    own = "source" if "source" in given.values() and names.side(declared.name) == "source" else main
    if role != "positions":
        return form.format(f"torch.zeros({own}.shape[:2], dtype=torch.long)")
    positions = f"torch.arange({own}.size(1))"
    if len(declared.dims) == 1:
        return positions
    return f"{positions}[None]" if declared.dims[0] == 1 else form.format(f"{positions}.expand({own}.shape[:2])")


def _empty_cache(declared: Input, main: str) -> str:
    """Its last axis that is not fixed is its length, and any other is the batch."""
    free = [axis for axis, dim in enumerate(declared.dims) if isinstance(dim, str) or not dim]
    if not free or free[-1] == 0:
        raise BadGraph(f"takes the cache {declared}, which cannot be empty. Export it without, or at any length.")
    sides = [f"{main}.size(0)" if isinstance(dim, str) else str(dim) for dim in declared.dims]
    sides[free[-1]] = "0"
    return f"torch.zeros({', '.join(sides)})"


def _mask(declared: Input, given: dict[Input, str], layout: str, sizes: Sizes) -> str | None:
    """A mask that fits the declared shape and hides nothing, if true keeps a key. `binding` finds its real form."""
    pairs = (pair for each, name in given.items() for pair in zip(each.dims, _axes(name, layout), strict=True))
    named = {dim: getattr(sizes, axis) for dim, axis in pairs if dim}
    texts = _OF_THE_TARGET
    if SOURCE_SIDE & set(given.values()):
        is_for_source = names.side(declared.name) == "source" or not {"values", "v"}.isdisjoint(given.values())
        texts = _OF_THE_SOURCE + texts if is_for_source else texts + _OF_THE_SOURCE
    scope = {name: torch.tensor(value) for name, value in case(sizes, "open", {}).items() if name in MASKS}
    shapes = {text: tuple(eval(text, scope).shape) for text in texts if sizes.B == 1 or not text.endswith("[0]")}

    def doubts(text: str) -> int:
        """An axis with the name of a sequence's has that size. Any other that is free is seldom meant to be 1."""
        free = [(dim, side) for dim, side in zip(declared.dims, shapes[text], strict=True) if isinstance(dim, str)]
        return sum(side != named[dim] if dim in named else side == 1 for dim, side in free)

    return min((text for text in shapes if declared.takes(shapes[text])), key=doubts, default=None)
