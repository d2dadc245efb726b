"""Look for a call that takes images or frames. The weights suggest their shape, and running decides."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from math import isqrt, prod

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.call_search import try_plan
from attnspec.bind.calls import CHANNELS_LAST, FRAME_LAYOUTS, IMAGE_LAYOUT, VECTOR_LAYOUT, Plan, plans
from attnspec.bind.lengths import stated_lengths
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import entry_points
from attnspec.bind.slots import Picks
from attnspec.bind.trials import Guess, Trial
from attnspec.observe.members import members
from attnspec.paper.cases import SIGNALS, Sizes
from attnspec.trace.graph import is_dense

_PATCHES_PER_SIDE = Sizes.H // Sizes.P  # of a small image
COMMON_SIDES = (32, 28, 64, 224)
_COMMON_BANDS = (Sizes.F, 40, 64, 128)  # of a spectrogram
_MOST_PATCHES = 400
_MOST_VALUES_PER_IMAGE = 3 * 384 * 384
_FRAMES = 52  # enough to be shortened to a quarter, and padded after that
_MOST_FRAMES = 3000
_MOST_SHAPES = 12  # of images, and of frames
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)


def suggests_signals(search: Search, guess: Guess, built: object) -> bool:
    """Whether images and frames are worth trying before sequences."""
    if not isinstance(built, nn.Module) or (_has_taken_sequences(search) and "s.H" not in guess.build):
        return False
    firsts = (argument.name for each in entry_points(built, guess.sizes)[:1] for argument in each.sequences[:1])
    is_told_sizes = any(names.meaning(slot.name) in ("image", "patch", "grid") for slot in search.slots)
    return bool(_shortens_frames(built) or _convolutions(built) or is_told_sizes or any(map(names.is_a_signal, firsts)))


def _shortens_frames(built: nn.Module) -> bool:
    """Whether it has a strided 1-D convolution, as models of audio do."""
    return any(isinstance(layer, nn.Conv1d) and layer.stride[0] > 1 for layer in built.modules())


def _has_taken_sequences(search: Search) -> bool:
    """Whether, with an earlier constructor, tokens or vectors did best and got through a linear map."""
    trial = search.best and search.best.trial
    if not trial or not trial.run or not set(trial.guess.inputs).isdisjoint(SIGNALS):
        return False
    return any(map(is_dense, trial.run.graph.live))


def search_signals(search: Search, picks: Picks, guess: Guess, built: object) -> TriedCall | None:
    """The call that gets furthest. The search's best is left as it is."""
    if not isinstance(built, nn.Module):
        return None
    best: TriedCall | None = None
    for resized, plan in _in_the_best_layout(search, _calls(search, guess, built)):
        tried = try_plan(search, picks, resized, plan)
        if not _is_plausible(tried.trial):
            continue
        if not best or tried.trial.rank > best.trial.rank:
            best = tried
        rank = tried.trial.rank
        if rank.ran and plan.layout == IMAGE_LAYOUT and (rank.directed or not rank.readable):
            break
        if rank.complete and rank.directed and rank.along_time:
            break
    return best and _at_attended_length(search, best)


def _in_the_best_layout(search: Search, calls: Iterator[tuple[Guess, Plan]]) -> Iterator[tuple[Guess, Plan]]:
    """A few of the calls in one layout, if an earlier constructor has shown which it takes. Otherwise all of them."""
    known = search.best
    if not (known and known.plan and known.plan.inputs & set(SIGNALS) and known.trial.progress > 0):
        return calls
    layout = known.plan.layout
    return islice((call for call in calls if call[1].layout == layout), _MOST_SHAPES // 3)


def _is_plausible(trial: Trial) -> bool:
    """Whether the code took the input as images or frames.

    Frames that go straight into an attention do not count: they are only ordinary vectors of another width.
    """
    if not trial.run or trial.sites is None:
        return trial.progress > 0
    starts = trial.run.graph.signal_starts.items()
    return bool(trial.sites and starts) and all(start is not given or len(given.shape) == 4 for given, start in starts)


def _at_attended_length(search: Search, tried: TriedCall) -> TriedCall:
    """The call with L set to the number of positions that an image model attends to, since masks are made for L."""
    trial = tried.trial
    if not tried.plan or not trial.sites or tried.plan.inputs != {"images"}:
        return tried
    return replace(tried, trial=search.attempt(trial.guess.resized(L=trial.sites[0].L), tried.plan))


def _calls(search: Search, guess: Guess, built: nn.Module) -> Iterator[tuple[Guess, Plan]]:
    def each(layouts: list[str], shapes: Iterator[dict[str, int]]) -> Iterator[tuple[Guess, Plan]]:
        candidates = [plan for layout in layouts for plan in plans(built, guess.sizes, layout)]
        for sizes, plan in product(islice(shapes, _MOST_SHAPES), candidates):
            if length := sizes.get("L"):
                is_source = "source_frames" in plan.inputs
                yield guess.resized(F=sizes["F"], **{"S" if is_source else "L": length}), plan
            else:
                yield guess.resized(**sizes), plan

    held, widths = _held_values(search, built), _frame_widths(guess, built)
    images = each([IMAGE_LAYOUT], _image_shapes(guess, built, held))
    frames = each(list(FRAME_LAYOUTS), ({"L": n, "F": width} for n in _frame_counts(built, held) for width in widths))
    if "s.H" in guess.build:
        yield from images
        return
    for calls in (frames, images) if _shortens_frames(built) else (images, frames):
        yield from calls
    yield from each([CHANNELS_LAST], iter([{"C": guess.sizes.d_model, "H": _PATCHES_PER_SIDE, "W": _PATCHES_PER_SIDE}]))
    yield from each([VECTOR_LAYOUT], ({"S": 1, "F": width} for width in widths))


def _held_values(search: Search, built: nn.Module) -> dict[str, object]:
    """The globals, the constructor's own numbers and the attributes, by name."""
    defaults = {slot.name: slot.usual for slot in search.slots if slot.usual and not slot.text({})}
    attributes = {name: value for layer in built.modules() for name, value in vars(layer).items()}
    return {**search.globals.values, **defaults, **attributes}


def _convolutions(built: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in built.modules() if isinstance(layer, nn.Conv2d)]


def _table_lengths(built: nn.Module) -> list[int]:
    """The numbers of positions that its tensors suggest, if each is a table of positions with 0 to 2 class tokens."""
    tables = (
        member
        for owner, _, member in members(built)
        if isinstance(member, Tensor) and not isinstance(owner, nn.Linear | nn.Conv1d | nn.Conv2d | nn.LayerNorm)
    )
    shapes = [[side for side in table.shape if side > 1] for table in tables if not nn.parameter.is_lazy(table)]
    rows = [prod(shape[-2:-1]) for shape in shapes if len(shape) > 1]
    return list(dict.fromkeys(count - extra for count in rows for extra in (1, 0, 2) if count - extra > 1))


def _image_shapes(guess: Guess, built: nn.Module, held: dict[str, object]) -> Iterator[dict[str, int]]:
    sizes, convolutions = guess.sizes, _convolutions(built)
    if "s.C" in guess.build:
        channels = [sizes.C]
    else:
        channels = [convolutions[0].in_channels] if convolutions else [sizes.C, 1, sizes.d_model]
    if "s.H" in guess.build or "s.W" in guess.build:
        return ({"C": count} for count in channels)
    by_channels = {count: list(_sides(built, held, count)) for count in channels}
    ranked = ((rank, count, side) for count, sides in by_channels.items() for rank, side in enumerate(sides))
    shapes = dict.fromkeys((count, *side) for _, count, side in sorted(ranked, key=lambda each: each[0]))
    return ({"C": count, "H": height, "W": width} for count, height, width in shapes)


def _sides(built: nn.Module, held: dict[str, object], channels: int) -> Iterator[tuple[int, int]]:
    """The heights and widths to try: a small one, those that the code states, those that fit its table, common ones."""
    patches = _patch_sides(built, held, channels)
    grids = [isqrt(count) for count in _table_lengths(built) if isqrt(count) ** 2 == count]
    stated = [_as_pair(value) for name, value in held.items() if names.meaning(name) in ("image", "grid")]
    squares = [*(grid * patch for grid in grids for patch in patches), *COMMON_SIDES]
    small = [(_PATCHES_PER_SIDE * patch, _PATCHES_PER_SIDE * patch) for patch in patches[:2]]
    for pair in dict.fromkeys([*small, *stated, *zip(squares, squares, strict=True)]):
        if pair and prod(pair) <= _MOST_PATCHES * max(patches) ** 2 and channels * prod(pair) <= _MOST_VALUES_PER_IMAGE:
            yield pair


def _patch_sides(built: nn.Module, held: dict[str, object], channels: int) -> list[int]:
    """How many pixels along a side may make one position. 1 stands for a feature map, whose cells are positions."""
    strided = (_as_pair(layer.stride) for layer in built.modules() if isinstance(layer, (nn.Conv2d, *_POOLS)))
    stated = (_as_pair(value) for name, value in held.items() if names.meaning(name) == "patch")
    sides = [prod(pair[0] for pair in strided if pair), *(pair[0] for pair in stated if pair)]
    areas = (layer.in_features / channels for layer in built.modules() if isinstance(layer, nn.Linear))
    if channels <= Sizes.P:
        sides += [isqrt(int(area)) for area in areas if isqrt(int(area)) ** 2 == area]
    return [side for side in dict.fromkeys(sides) if side > 1][:3] or [1]


def _as_pair(value: object) -> tuple[int, int] | None:
    match value:
        case int(side) if side > 0:
            return side, side
        case [*_, int(height), int(width)]:
            return height, width
    return None


def _frame_widths(guess: Guess, built: nn.Module) -> list[int]:
    """The widths that the model's first maps take.

    Common ones are added if it has 2-D convolutions, whose weights do not show the width of a spectrogram.
    """
    kinds = (nn.Linear, nn.Conv1d)
    maps = [layer.weight for layer in built.modules() if isinstance(layer, kinds) and type(layer) in kinds]
    widths = list(dict.fromkeys(weight.shape[1] for weight in maps))
    input_widths = [width for width in widths if all(len(weight) != width for weight in maps)]  # no map outputs them
    common_widths = [guess.sizes.d_model, *_COMMON_BANDS] if _convolutions(built) else []
    return list(dict.fromkeys([*common_widths, *input_widths[:2], *widths[:1]]))


def _frame_counts(built: nn.Module, held: dict[str, object]) -> list[int]:
    """The numbers of frames to try: the usual one, those that the code states, and those that fill its table."""
    hop = prod(layer.stride[0] for layer in built.modules() if isinstance(layer, nn.Conv1d))
    counts = [_FRAMES, *(hop * length for length in (*stated_lengths(held), *_table_lengths(built)))]
    return [count for count in dict.fromkeys(counts) if 1 < count <= min(_MOST_FRAMES, hop * _MOST_PATCHES)]
