"""Turn a call that ran into bindings: find its masks, and decide in which other ways it is to be checked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.call_like_project import call_like_project
from attnspec.bind.call_search import try_plans
from attnspec.bind.calls import Plan, plans
from attnspec.bind.catalogue import Definition
from attnspec.bind.certain_crashes import raises_on_any_arguments
from attnspec.bind.failed_steps import operands, users_step
from attnspec.bind.lengths import has_ambiguous_axes, lengthened, longest
from attnspec.bind.mask_forms import likeliest_form
from attnspec.bind.masks import Masks, MaskSearch
from attnspec.bind.named_masks import as_named
from attnspec.bind.next_tokens import predicts_next_token
from attnspec.bind.optional_positions import with_optional_positions
from attnspec.bind.scales import with_right_scale
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import Slot, parameters
from attnspec.bind.trials import BUDGET, Bench, Guess, Trial
from attnspec.observe.scores import Scores
from attnspec.paper.cases import REAL_IDS, SOURCE_SIDE
from attnspec.trace.errors import is_refusal
from attnspec.trace.source import functions_of


@dataclass
class _Use:
    """One way to use the component that is to be checked."""

    tried: TriedCall
    causal: bool = False  # it is meant to be causal
    turned: bool = False  # a flag that switches causality has its other value


def bindings(search: Search, tried: TriedCall, definition: Definition) -> Iterator[Binding | Unbound]:
    """A binding for each way to use the component. `choices.alternatives` ranks the other readings of each."""
    search.bench.budget = max(search.bench.budget, BUDGET // 2)
    like_project = call_like_project(search, _with_distinct_axes(search, tried), definition)
    tried = with_optional_positions(search, like_project.tried, definition)
    alone, uses = tried.trial.is_one_attention, _uses(search, tried, definition)
    masks_by_use = [find_masks(search, use.tried, alone) for use in uses]
    masks_by_use[0] = as_named(search, uses[0].tried, masks_by_use[0]) or masks_by_use[0]
    has_mask_flag = any(slot.meaning == "flag" and names.says_mask(slot.name) for slot in search.slots)
    if has_mask_flag:
        masks_by_use = _without_masks_turned_off(uses, masks_by_use)
    understood = {argument for masks in masks_by_use for argument in (*masks.forms, *masks.switches)}
    unexplained = [argument for argument in masks_by_use[0].unexplained if argument not in understood]
    plan = masks_by_use[0].plan
    if not_masks := [a for a in plan.unknowns if plan.values[a] != "None" and a not in (*understood, *unexplained)]:
        reason = f"It runs with a mask for `{not_masks[0].name}`, but does not use it as one."
        yield Unbound(definition.name, f"{reason} Pass what it takes in an adapter: see docs/adapters.md.")
        return
    yield from (_for_unexplained_mask(search, tried, plan, a, definition) for a in unexplained)
    for use, masks in zip(uses, masks_by_use, strict=True):
        if has_mask_flag and not masks.hides and any(other.hides for other in masks_by_use):
            continue  # the flag has turned its masking off
        for binding in _bindings_for(search, use, masks):
            # A caller that supplies the embedding may have put the positions in it.
            binding.options["positions"] = not any(map(_is_given_embedding, search.slots))
            binding.options["masks"] = not unexplained  # a mask that is left out would look like a fault
            binding.evidence |= like_project.evidence
            binding.remarks = [*binding.remarks, *like_project.remarks]
            if masks.forms and use.turned:
                binding.options["trains"] = False  # with dropout, torch refuses a mask beside its causal flag
            yield binding


def _without_masks_turned_off(uses: list[_Use], masks_by_use: list[Masks]) -> list[Masks]:
    """The masks for each use, with none for a use in which the component's mask flag turns all masking off."""
    hiding = [_hides_keys(use.tried.trial) for use in uses]
    return [
        Masks(masks.plan.without_masks()) if masks.idle and any(hiding) and not hides else masks
        for masks, hides in zip(masks_by_use, hiding, strict=True)
    ]


def _with_distinct_axes(search: Search, tried: TriedCall) -> TriedCall:
    """The same call on longer sequences, if a length could be mistaken for the batch size."""
    if not tried.plan or not has_ambiguous_axes(tried.trial):
        return tried
    trial = search.attempt(lengthened(tried.trial.guess), tried.plan)
    return replace(tried, trial=trial) if trial.sites and not has_ambiguous_axes(trial) else tried


def trains_without_masks(bench: Bench, binding: Binding) -> bool:
    """Whether the component runs in training mode when it is given no mask.

    If it does, an error in that mode may come from the form that was guessed for a mask.
    """
    bare = binding.plan and replace(binding.guess, body=binding.plan.without_masks().body())
    return bool(bare and not bench.coverage_of(bare).training.error)


def _is_given_embedding(slot: Slot) -> bool:
    return slot.meaning == "part" and (names.is_an_embedding(slot.name) or "nn.Embedding(" in str(slot.text({})))


def _uses(search: Search, tried: TriedCall, definition: Definition) -> list[_Use]:
    """The ways to use the component.

    A lone attention is also used on a single sequence, and with each flag that switches causality turned.
    """
    built = search.bench.specimen(tried.trial.guess).module
    uses = [_Use(tried, causal=not _causal_flags(search) and _is_meant_causal(tried, definition))]
    if tried.trial.is_one_attention:
        if single := _on_one_sequence(search, tried, built):
            uses.append(_Use(single))
        uses += _with_flags_turned(search, single or tried)
    return uses


def _causal_flags(search: Search) -> list[Slot]:
    return [slot for slot in search.slots if slot.meaning == "flag" and names.switches_causality(slot.name)]


def _is_meant_causal(tried: TriedCall, definition: Definition) -> bool:
    """Whether it takes one sequence of tokens, has no flag for causality, and is used to predict the next token."""
    assert tried.plan and tried.trial.run
    inputs = set(tried.trial.guess.inputs)
    has_flag = any(set(options) == {"True", "False"} for options in tried.plan.options.values())
    if "tokens" not in inputs or inputs & SOURCE_SIDE or has_flag:
        return False
    return predicts_next_token(definition, tried.trial.run)


def _on_one_sequence(search: Search, tried: TriedCall, built: object) -> TriedCall | None:
    """A cross-attention's call as a self-attention, if that runs. This replaces the search's best."""
    guess, search.best = tried.trial.guess, None
    if tried.plan and "memory" in guess.inputs:
        candidates = plans(built, guess.sizes, tried.plan.layout)
        try_plans(search, tried.picks, guess, [plan for plan in candidates if plan.inputs == {"x"}])
    return search.best if search.best and search.best.trial.is_one_attention else None


def _with_flags_turned(search: Search, tried: TriedCall) -> Iterator[_Use]:
    plan, guess = tried.plan, tried.trial.guess
    assert plan
    if "k" in guess.inputs:  # a causal flag is for a sequence against itself
        guess = guess.resized(S=guess.sizes.L)
    turns = [
        (slot.name, slot.options[1], search.rebuilt(guess, {**tried.picks, slot: slot.options[1]}), plan)
        for slot in _causal_flags(search)
    ]
    for argument, options in plan.options.items():
        if names.switches_causality(argument.name):
            values = (value for value in options[1:] if value in ("True", "False") or str(value).startswith("'"))
            turns += [(argument.name, value, guess, plan.given(argument, value)) for value in values]
    for name, value, its_guess, its_plan in turns:
        if (trial := search.attempt(its_guess, its_plan)).is_one_attention:
            asks_for_causal = names.says_causal(name if value == "True" else str(value))
            yield _Use(TriedCall(its_plan, trial, tried.picks), asks_for_causal, turned=True)


def find_masks(search: Search, tried: TriedCall, alone: bool) -> Masks:
    """Find the form of each mask. This also changes `tried`, to suit the code's padding id and scale."""
    assert tried.plan and tried.trial.run
    guess, padding = tried.trial.guess, tried.trial.run.padding()
    if (largest := max(padding.values(), default=0)) >= guess.sizes.vocab:
        guess = guess.resized(vocab=largest + 1)
    if guess is not tried.trial.guess or not REAL_IDS.isdisjoint(padding.values()):
        tried.trial = search.attempt(guess, tried.plan, "open", padding)
    masks = MaskSearch(tried.trial, search.attempts_of(guess, padding), alone).find(tried.plan)
    # The scale can be seen only now that the masks hide no more than they should.
    if better := with_right_scale(search, tried, masks.plan):
        masks.plan, tried.picks = better.plan or masks.plan, better.picks
        tried.trial.guess = replace(guess, build=better.trial.guess.build)
    return masks


def binding_for(search: Search, tried: TriedCall, masks: Masks) -> Binding:
    """The binding for this call and these masks, with what was assumed. It has no options for the decorator yet."""
    assert tried.trial.run
    polarities = {argument.name: form.polarity for argument, form in masks.forms.items() if not form.is_lengths}
    remarks = [masks.plan.layout, *(f"{name}: {polarity.name}" for name, polarity in polarities.items())]
    remarks += [f"{argument.name}: a switch" for argument in masks.switches]
    if ids := dict.fromkeys(tried.trial.run.padding().values()):
        remarks.append(f"padding id {' and '.join(map(str, ids))}")
    return Binding(
        replace(tried.trial.guess, body=masks.plan.body()),
        remarks=remarks,
        polarities={polarity.keeps for polarity in polarities.values() if polarity.keeps is not None},
        plan=masks.plan,
        picks=tried.picks,
        masks=masks,
        search=search.restarted(),
        evidence=dict(masks.evidence),
    )


def _bindings_for(search: Search, use: _Use, masks: Masks) -> Iterator[Binding]:
    plan, trial = use.tried.plan, use.tried.trial
    assert plan
    projected, crash = _with_projection(search, trial.guess, masks.plan)
    if crash:
        yield Binding(crash, options={"certain": True})
    caller_hides_future = any(form.content in ("mask", "causal", "memory_mask") for form in masks.forms.values())
    options = {"causal": use.causal and not caller_hides_future, "longest": longest(search, use.tried.picks)}
    yield replace(binding_for(search, use.tried, replace(masks, plan=projected)), options={**options})

    # Given no mask, it may make one of its own, which the run with a mask never reaches.
    if plan.passes_masks or not masks.forms:
        return
    remarks = [plan.layout, "given no mask"]
    has_a_flag_on = "True" in f"{trial.guess.build}{trial.guess.body}"
    if caller_hides_future and use.causal and has_a_flag_on:
        yield Binding(trial.guess, options={"causal": True}, remarks=remarks)
    elif _hides_keys(trial) and trial.run:
        with_open_masks = search.attempt(trial.guess, masks.plan, "open", trial.run.padding())
        if not _hides_keys(with_open_masks):
            yield Binding(trial.guess, remarks=remarks)


def _hides_keys(trial: Trial) -> bool:
    return any(not Scores(site).sees.all() for site in trial.sites or ())


def _with_projection(search: Search, guess: Guess, plan: Plan) -> tuple[Plan, Guess | None]:
    """The plan followed by the projection to logits, if a model with `encode` and `decode` has a method for that.

    The second result is the guess that calls this method, if it crashes.
    """
    methods = list(functions_of(type(search.bench.specimen(guess).module))) if len(plan.methods) > 1 else []
    crash = None
    for method in (m for m in methods if names.may_be_the_projection(m.__name__) and len(parameters(m)) == 2):
        name = method.__name__
        projected = replace(plan, around=f"module.{name}({{}})")
        if (trial := search.attempt(guess, projected)).sites:
            return projected, None
        is_internal = any(name in other.__code__.co_names for other in methods if other is not method)
        is_for_callers = names.is_the_projection(name) and not is_internal and not search.has_meaning("part")
        if is_for_callers and trial.run and (error := trial.run.error) and not is_refusal(error):
            given_a_tuple = isinstance(error, TypeError | AttributeError) and tuple in map(type, operands(error))
            crash = crash if given_a_tuple else trial.guess
    return plan, crash


def _for_unexplained_mask(
    search: Search, tried: TriedCall, plan: Plan, argument: Argument, definition: Definition
) -> Binding | Unbound:
    """What to report of a mask that no form explains: it is a switch, it crashes the code, or it is not understood."""
    guess = tried.trial.guess
    mask = likeliest_form(argument, tried.trial, tried.trial.is_one_attention).text
    trial = search.attempt(guess, plan.given(argument, mask))
    if isinstance(trial.error, RuntimeError) and (step := users_step(trial.error)) and step.tests_truth:
        if _hides_keys(switched := search.attempt(guess.resized(S=guess.sizes.L), plan.given(argument, "True"))):
            return Binding(switched.guess, remarks=[plan.layout, f"{argument.name}: a switch"])
        as_lists = (plan.given(argument, text) for text in (f"({mask}).tolist()", f"[{mask}]"))
        if names.says_mask(argument.name) and not any(search.attempt(guess, other).sites for other in as_lists):
            return Binding(trial.guess, options={"certain": True})
    if not isinstance(trial.error, AttributeError) and raises_on_any_arguments(search, trial, definition.catalogue):
        return Binding(trial.guess, options={"certain": True})
    reason = f"No shape or polarity of `{argument.name}` ran and hid what a mask should."
    return Unbound(definition.name, f"{reason} Pass the mask yourself in an adapter: see docs/adapters.md.")
