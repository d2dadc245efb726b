"""Build two components at the same sizes, and give them the same weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from attnspec.comparison.difference import Difference
from attnspec.comparison.entries import Entry
from attnspec.comparison.lending import rounded_to
from attnspec.comparison.roles import Key, Roles
from attnspec.comparison.sides import Side
from attnspec.comparison.trials import LARGE, Trials
from attnspec.comparison.weights import Conversion, copy_by_name, shapes
from attnspec.observe.members import made_twice, members
from attnspec.observe.observation import ComponentError
from attnspec.paper.cases import Sizes
from attnspec.paper.tolerance import BITS
from attnspec.subject import Place
from attnspec.trace.errors import Unreadable
from attnspec.trace.source import assignment
from attnspec.trace.tape import Node

_SIZES = ("d_model", "h", "d_k", "d_v", "N")  # that two models must share before their weights can be paired
_ADVICE = "Give the sizes yourself, as in `model.py:Class(arguments)`"


class Pair:
    """B is a *drop-in* if it takes A's arguments and has A's names for its weights. It is then called just as A is."""

    def __init__(self, a: Side, b: Side, is_drop_in: bool) -> None:
        self.a, self.b, self.is_drop_in = a, b, is_drop_in
        self.is_by_role = False
        self.unpaired: set[int] = set()  # the weights that have no counterpart, and so keep numbers of their own
        self.notes: list[str] = []

    @cached_property
    def trials(self) -> Trials:
        sizes = self.b.sizes if self.b.is_trained and not self.a.is_trained else self.a.sizes
        return Trials(self.a, self.b, sizes, self.is_drop_in)

    @property
    def count(self) -> int:
        return max(self.a.count, self.b.count)

    @cached_property
    def precision(self) -> str:
        """The lower one. It also counts that the weights of one side alone were rounded before they were loaded."""
        a, b = self.a, self.b
        rounded = {rounded_to(side.module) for side in (a, b) if side.is_trained}
        return min(a.precision, b.precision, *(rounded if len(rounded) > 1 else ()), key=BITS.__getitem__)

    def conversion(self, source: Side, goal: Side) -> Conversion:
        return Conversion(self._roles(source), self._roles(goal))

    def _roles(self, side: Side) -> Roles:
        """On a short input some expert may get no work."""
        if side.has_experts:
            trial = self.trials.long
            if not (run := side.record(trial.inputs, trial.sizes)).error:
                return side.roles(run)
        return side.first_roles

    def share_weights(self, agree: Callable[[], bool]) -> list[Difference]:
        """Returns what stands in the way. `agree` says whether the outputs do, with the weights as they are."""
        a, b = self.a, self.b
        if a.is_trained and b.is_trained:
            return []
        source, goal = (b, a) if b.is_trained else (a, b)
        if shapes(a) == shapes(b):
            return self._by_name(source, goal)
        if not _have_common_names(a, b):
            return self._by_role(source, goal)
        with suppress(Unreadable):
            if not self._by_role(source, goal) and agree():
                return []
        self.is_by_role, self.notes = False, []
        misfits = [name for name, shape in shapes(b).items() if shapes(a).get(name, shape) != shape]
        if misfits and not self.is_drop_in:
            return self._by_role(source, goal)
        return [self._misfit(misfits[0])] if misfits else self._by_name(source, goal)

    def _misfit(self, name: str) -> Difference:
        a, b = self.a, self.b
        says = f"`{name}` has the shape {shapes(a)[name]} in A and {shapes(b)[name]} in B."
        return Difference("weight-shape", says, _made_at(a, name), _made_at(b, name))

    def _by_name(self, source: Side, goal: Side) -> list[Difference]:
        copy_by_name(source, goal)
        lone = source.weights.keys() ^ goal.weights.keys()
        self.unpaired = {id(weight) for side in (source, goal) for name, weight in side.weights.items() if name in lone}
        common = (name for name in goal.weights if name in source.weights)
        clash = next((name for name in common if not goal.weights[name].equal(source.weights[name])), None)
        if clash is None:
            return []
        twin = goal.name_of(goal.weights[clash])
        says = f"In {goal.letter}, `{clash}` and `{twin}` are one weight. In {source.letter} they are two."
        found = self._shared(says, *(_last_use(side, clash) for side in (self.a, self.b)))
        if not source.is_trained:  # so that the rest can be compared
            copy_by_name(goal, source)
        return [found]

    def _by_role(self, source: Side, goal: Side) -> list[Difference]:
        conversion = self.conversion(source, goal)
        if conversion.misfits:
            key = conversion.misfits[0]
            shaped = f"{_sized(source, conversion.source, key)}, and {_sized(goal, conversion.goal, key)}"
            raise Unreadable(f"they could not be built at the same sizes: {shaped}. {_ADVICE}")
        self.is_by_role, self.unpaired = True, conversion.unpaired()
        changes = conversion.changes(source, goal) if self.count <= LARGE else []
        self.notes = [f"{source.letter}'s weights were given to {goal.letter} by role.", *(f"{c}." for c in changes)]
        if not (clashes := conversion.apply()):
            return []
        in_source, in_goal = (roles.found[clashes[0]].node for roles in (conversion.source, conversion.goal))
        if not source.is_trained:
            Conversion(conversion.goal, conversion.source).apply()
        name = _name_in(goal, conversion.goal, clashes[0])
        says = f"{goal.letter} uses `{name}` for two jobs, and {source.letter} has a weight for each."
        return [self._shared(says, *((in_source, in_goal) if source is self.a else (in_goal, in_source)))]

    def _shared(self, says: str, in_a: Node | None, in_b: Node | None) -> Difference:
        return Difference("weight-shared", says, _used_again_at(self.a, in_a), _used_again_at(self.b, in_b))


def _sized(side: Side, roles: Roles, key: Key) -> str:
    return f"{side.letter} has {' × '.join(map(str, roles.found[key].shape))} numbers in `{_name_in(side, roles, key)}`"


def _name_in(side: Side, roles: Roles, key: Key) -> str | None:
    return side.name_of(roles.weights_at(roles.found[key].cells())[0])


def _used_again_at(side: Side, use: Node | None) -> Place:
    return made_twice(use.call, use.place) if use else side.first.place()


def _last_use(side: Side, name: str) -> Node | None:
    nodes, weight = side.first.tape.nodes, side.weights[name]
    return next((node for node in reversed(nodes) if any(parent.tensor is weight for parent in node.parents)), None)


def _made_at(side: Side, name: str) -> Place:
    """The innermost of the user's lines that stores a weight, or a module that holds it."""
    held, place, wanted = list(members(side.module)), Place(side.name), side.weights[name]
    while not place.file and (holder := next((each for each in held if each[2] is wanted), None)):
        place, wanted = assignment(holder[0], holder[1], place), holder[0]  # type: ignore[assignment]
    return place


def _have_common_names(a: Side, b: Side) -> bool:
    """One may have more weights than the other. Where each has a name of its own, a weight may have been renamed."""
    fewer, more = sorted((a.weights.keys(), b.weights.keys()), key=len)
    return fewer <= more and bool(fewer or not more)


def drop_in(a: Side, entry: Entry) -> Pair | None:
    """B as this entry builds it, if it can stand in for A."""
    try:
        b = Side("B", replace(entry, recipe=replace(entry.recipe, call=a.call)), entry.recipe.sizes)
    except ComponentError:
        return None
    is_alike = a.entry.is_guessed and entry.is_guessed and a.parameters == b.parameters and _have_common_names(a, b)
    return Pair(a, b, is_drop_in=True) if is_alike and (a.weights or a.name == b.name) else None


def at_the_same_sizes(a: Side, b: Side) -> Pair:
    """Code may fix a size or derive it, so each is also tried at the sizes that the other turns out to have."""
    if a.first.error or b.first.error or (a.is_trained and b.is_trained):
        return Pair(a, b, is_drop_in=False)
    try:
        nearest, unequal = (a, b), _unequal(a, b)
    except Unreadable:
        if shapes(a) != shapes(b):
            raise
        return Pair(a, b, is_drop_in=False)  # their weights go by name
    for one, other in _candidates(a, b):
        if one.first.error or other.first.error:
            continue
        if _measured(one) == _measured(other, _measured(one)):
            return Pair(one, other, is_drop_in=False)
        if len(_unequal(one, other)) < len(unequal):
            nearest, unequal = (one, other), _unequal(one, other)
    if unequal:
        raise Unreadable(f"they could not be built at the same sizes: {unequal[0]}. {_ADVICE}")
    return Pair(*nearest, is_drop_in=False)


def _unequal(a: Side, b: Side) -> list[str]:
    in_a, in_b = vars(_measured(a)), vars(_measured(b))
    return [f"{name} is {in_a[name]} in A and {in_b[name]} in B" for name in _SIZES if in_a[name] != in_b[name]]


def _candidates(a: Side, b: Side) -> Iterator[tuple[Side, Side]]:
    if a.sizes == b.sizes:
        yield a, b
    if not b.is_trained:
        with suppress(ComponentError):
            yield a, Side("B", b.entry, _measured(a))
    if not a.is_trained:
        with suppress(ComponentError):
            yield Side("A", a.entry, _measured(b)), b


def _measured(side: Side, like: Sizes | None = None) -> Sizes:
    """With `like`, the length of a table of positions does not count."""
    sizes = side.first_roles.sizes(like or side.sizes)
    return replace(sizes, max_len=like.max_len) if like else sizes
