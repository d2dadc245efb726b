"""The inner loop of a search: try layouts, lengths, orders of the inputs and masks on one built instance."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from attnspec.bind.calls import USUAL_LAYOUT, Plan, layouts, plans
from attnspec.bind.lengths import lengths
from attnspec.bind.mask_forms import with_required_masks
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Picks
from attnspec.bind.trials import GOOD, Guess, Trial
from attnspec.paper.cases import SOURCE_SIDE


def search_quickly(search: Search, picks: Picks, guess: Guess, built: object) -> None:
    """Try the calls in the usual layout, at the usual lengths."""
    candidates = list(plans(built, guess.sizes, USUAL_LAYOUT))
    try_plans(search, picks, guess, candidates)
    _try_swapped_lengths(search, picks, candidates)


def search_thoroughly(search: Search, picks: Picks, guess: Guess, built: object) -> None:
    """Try the layouts and lengths that the quick search leaves out."""
    for layout in layouts(built, guess.sizes):
        candidates = list(plans(built, guess.sizes, layout))
        for resized in lengths(search, guess, built):
            if layout != USUAL_LAYOUT or resized is not guess:
                try_plans(search, picks, resized, candidates)
            candidates, best = _no_larger_than_the_best(search, candidates), search.best
            if not best or not best.plan or best.trial.rank.complete:
                break
            if best.plan.layout != layout and (search.bench.needs_attention or best.trial.rank.ran):
                break
        if search.best and (rank := search.best.trial.rank).complete:
            _try_swapped_lengths(search, picks, candidates)
            if rank.along_time and (rank.whole or (layout != USUAL_LAYOUT and not search.best.trial.folds_batch)):
                return


def _no_larger_than_the_best(search: Search, candidates: list[Plan]) -> list[Plan]:
    """If the best call got only part of the way, keep the candidates that have no more inputs and masks than it."""
    best = search.best
    if not best or not best.plan or best.trial.rank.complete or best.trial.progress <= 0:
        return candidates
    inputs, masks = len(best.plan.inputs), len(best.plan.masks)
    return [plan for plan in candidates if len(plan.inputs) <= inputs and len(plan.masks) <= masks]


def _try_swapped_lengths(search: Search, picks: Picks, candidates: list[Plan]) -> None:
    """If the code runs only with source and target exchanged, try each at the other's length."""
    best = search.best
    if best and best.picks is picks and best.trial.rank.complete and not best.trial.rank.directed:
        guess = best.trial.guess
        try_plans(search, picks, guess.resized(L=guess.sizes.S, S=guess.sizes.L), candidates)


def try_plans(search: Search, picks: Picks, guess: Guess, candidates: list[Plan]) -> None:
    """Try the plans, and note the best in the search.

    Plans with the same inputs are tried in every order, and then at equal lengths, before any with fewer inputs.
    """
    sizes = guess.sizes
    for inputs, group in groupby((plan.pinned(search.pinned) for plan in candidates), key=lambda plan: plan.inputs):
        orders = list(group)
        for length in dict.fromkeys([sizes.S, sizes.L] if inputs & SOURCE_SIDE else [sizes.S]):
            trials = []
            for plan in orders:
                search.note(tried := try_plan(search, picks, guess.resized(S=length), plan))
                trials.append(tried.trial)
                if tried.trial.rank == GOOD or ("tokens" in inputs and search.width_in_error()):
                    return
            if any(trial.rank.complete for trial in trials):
                return
            stopped_midway = any(trial.progress > 0 and trial.sites is None for trial in trials)
            if not stopped_midway:
                break


def plans_like(search: Search, guess: Guess, usual: Plan, layout: str) -> Iterator[Plan]:
    """Every plan in this layout. Arguments other than sequences and masks keep the values that `usual` gives them."""
    built = search.bench.specimen(guess).module
    kept = {argument: usual.values[argument] for argument in (*usual.options, *search.pinned)}
    for plan in plans(built, guess.sizes, layout) if layout in layouts(built, guess.sizes) else ():
        yield replace(plan, values={**plan.values, **kept}, options={}, around=usual.around)


def _unread_optionals(plan: Plan, trial: Trial) -> list[Argument]:
    """The optional parameters that were given a second sequence which the code never used."""
    if not trial.sites or not trial.run or trial.rank.complete:
        return []
    tape = trial.run.tape
    given = {a: tape.inputs[name] for a, name in plan.sequences.items() if name in SOURCE_SIDE and not a.required}
    return [a for a, source in given.items() if not any(n.call.caller and n.follows(source) for n in tape.nodes)]


def try_plan(search: Search, picks: Picks, guess: Guess, plan: Plan) -> TriedCall:
    """The plan, with whatever masks and other arguments get it furthest."""

    def with_masks(plan: Plan) -> TriedCall:
        trial = search.attempt(guess, plan)
        may_need_a_mask = trial.progress > 0 or isinstance(trial.error, AssertionError | AttributeError | TypeError)
        if not trial.rank.ran and plan.masks and may_need_a_mask:
            plan, trial = with_required_masks(plan, trial, search.attempts_of(guess), search.hopeless_obstacles)
        return TriedCall(plan, trial, picks)

    tried = with_masks(plan)
    if tried.plan and (unread := _unread_optionals(tried.plan, tried.trial)):
        tried = max(tried, with_masks(tried.plan.without(unread)), key=lambda each: each.trial.rank)
    for argument, options in plan.options.items():
        for option in options[1:]:
            if tried.plan and not tried.trial.rank.readable and tried.trial.progress > 0:
                tried = max(tried, with_masks(tried.plan.given(argument, option)), key=lambda each: each.trial.rank)
    return tried
