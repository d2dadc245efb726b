"""Bind one class or function: search for a call, settle its masks, and decide what else to try on it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.calls import Plan, plans
from attnspec.bind.catalogue import Definition
from attnspec.bind.crashes import is_inherent
from attnspec.bind.lengths import longest
from attnspec.bind.masks import ADDITIVE, Masks, first_form, settle
from attnspec.bind.scales import innocent
from attnspec.bind.search import Found, Search
from attnspec.bind.signatures import Argument
from attnspec.bind.slots import is_named, parameters
from attnspec.bind.trials import BUDGET, Bench, Guess, Trial
from attnspec.observe.scores import Scores
from attnspec.trace.errors import is_refusal
from attnspec.trace.source import functions_of


def bindings(search: Search, found: Found, definition: Definition) -> Iterator[Binding | Unbound]:
    """For a call that ran. One attention is also bound on a single sequence, and with each causal flag turned."""
    search.bench.left = max(search.bench.left, BUDGET // 2)
    built = search.bench.specimen(found.trial.guess).module
    alone = is_alone(found.trial)
    ways = [(found, _meant_causal(found, definition, built) and not _has_switch(search))]
    turned: list[tuple[Found, bool]] = []
    if alone:
        found = _on_one_sequence(search, found, built) or found
        turned = list(_turned_flags(search, found))
        ways += [(found, False)] * (found is not ways[0][0]) + turned
    settled = [(way, causal, _settled(search, way, alone)) for way, causal in ways]
    understood = {argument for *_, masks in settled for argument in (*masks.forms, *masks.switches)}
    puzzling = [argument for argument in settled[0][2].puzzling if argument not in understood]
    yield from (_puzzled(search, settled[0][0], settled[0][2].plan, argument, definition) for argument in puzzling)
    switched = any(slot.role == "flag" and "mask" in slot.name.lower() for slot in search.slots)
    for way, causal, masks in settled:
        if switched and not masks.hides and any(other.hides for *_, other in settled):
            continue  # a flag has turned its masking off
        for binding in _written(search, way, causal, masks):
            binding.options["positions"] = not _was_given_embeddings(search)
            binding.options["masks"] = not puzzling  # a mask that is left out would look like a fault
            if masks.forms and any(way is other for other, _ in turned):
                binding.options["trains"] = False  # with dropout, torch refuses a mask beside its causal flag
            yield binding


def trains_without_masks(bench: Bench, binding: Binding) -> bool:
    """If so, an error in training mode may come from the form that was guessed for a mask."""
    plan = binding.plan
    bare = plan and plan.pinned(dict.fromkeys(plan.masks, "None"))
    return bool(bare and not bench.tour(replace(binding.guess, body=bare.body())).training.error)


def _puzzled(search: Search, found: Found, plan: Plan, argument: Argument, definition: Definition) -> Binding | Unbound:
    """For a mask that no form explains: it crashes the code, it is only a switch, or it is not understood."""
    guess = found.trial.guess
    plan = first_form(plan, argument, found.trial, is_alone(found.trial))
    trial = search.attempt(guess, plan)
    tested = "Boolean value of Tensor" in str(trial.error)
    square = replace(guess, sizes=replace(guess.sizes, S=guess.sizes.L))
    switched = search.attempt(square, plan.given(argument, "True")) if tested else None
    if switched and any(not Scores(site).sees.all() for site in switched.sites or ()):
        return Binding(switched.guess, remarks=[plan.layout, f"{argument.name}: a switch"])
    lists = (form.format(plan.values[argument]) for form in ("({}).tolist()", "[{}]"))
    tested = tested and "mask" in argument.name.lower()
    tested = tested and not any(search.attempt(guess, plan.given(argument, text)).sites for text in lists)
    if tested or (not isinstance(trial.error, AttributeError) and is_inherent(search, trial, definition.catalogue)):
        return Binding(trial.guess, options={"certain": True})
    reason = f"No shape or polarity of `{argument.name}` ran and hid what a mask should."
    return Unbound(definition.name, f"{reason} Pass the mask yourself in an adapter: see docs/adapters.md.")


def _was_given_embeddings(search: Search) -> bool:
    """Then its caller may be the one to add the positions."""
    parts = (f"{slot.name} {slot.text({})}" for slot in search.slots if slot.role == "part")
    return any(re.search(r"(?i)^\w*emb|^(src|source|tgt|trg|target)|nn\.Embedding\(", part) for part in parts)


def _has_switch(search: Search) -> bool:
    return any(slot.role == "flag" and names.switches_causality(slot.name) for slot in search.slots)


def _on_one_sequence(search: Search, found: Found, built: object) -> Found | None:
    guess, search.best = found.trial.guess, None
    if found.plan and "memory" in guess.inputs:
        every = plans(built, guess.sizes, found.plan.layout)
        search.calls(found.choice, guess, [plan for plan in every if plan.inputs == {"x"}])
    return search.best if search.best and is_alone(search.best.trial) else None


def _turned_flags(search: Search, found: Found) -> Iterator[tuple[Found, bool]]:
    """Each with whether it asks for a causal attention."""
    plan, guess = found.plan, found.trial.guess
    assert plan
    if "k" in guess.inputs:  # a causal flag is for a sequence against itself
        guess = replace(guess, sizes=replace(guess.sizes, S=guess.sizes.L))
    ways = []
    for slot in search.slots:
        if slot.role == "flag" and names.switches_causality(slot.name):
            choice = {**found.choice, slot: slot.options[1]}
            ways.append((slot.name, slot.options[1], search.guess(choice, guess.sizes, guess.settings), plan))
    for argument, options in plan.alternatives.items():
        if set(options) == {"True", "False"} and names.switches_causality(argument.name):
            ways.append((argument.name, options[1], guess, plan.given(argument, options[1])))
    for name, value, other, its_plan in ways:
        if is_alone(trial := search.attempt(other, its_plan)):
            yield Found(its_plan, trial, found.choice), "causal" in name and value == "True"


def is_alone(trial: Trial) -> bool:
    return len(trial.sites or ()) == 1 and trial.wiring.alone


def _settled(search: Search, found: Found, alone: bool) -> Masks:
    assert found.plan and found.trial.run
    guess, padding = found.trial.guess, found.trial.run.padding()
    if (largest := max(padding.values(), default=0)) >= guess.sizes.vocab:  # the code's own, for its own vocabulary
        guess = replace(guess, sizes=replace(guess.sizes, vocab=largest + 1))
    if guess is not found.trial.guess or not {1, 2, 3}.isdisjoint(padding.values()):
        found.trial = search.attempt(guess, found.plan, "open", padding)
    masks = settle(found.plan, found.trial, lambda plan, case: search.attempt(guess, plan, case, padding), alone)
    # The scale can be seen only now that the masks hide no more than they should.
    if better := innocent(search, found, masks.plan):
        masks.plan, found.choice = better.plan or masks.plan, better.choice
        found.trial.guess = replace(guess, build=better.trial.guess.build)
    return masks


def _written(search: Search, found: Found, causal: bool, masks: Masks) -> Iterator[Binding]:
    plan, trial = found.plan, found.trial
    assert plan and trial.run
    guess, padding = trial.guess, trial.run.padding()
    remarks = [plan.layout]
    remarks += [f"{a.name}: {form.polarity}" for a, form in masks.forms.items() if not form.content.endswith("lengths")]
    remarks += [f"{argument.name}: a switch" for argument in masks.switches]
    remarks += [f"padding id {' and '.join(map(str, dict.fromkeys(padding.values())))}"] * bool(padding)
    keeps = {
        "keeps" in form.polarity
        for form in masks.forms.values()
        if form.polarity != ADDITIVE and "lengths" not in form.content
    }
    callers = any(form.content in ("mask", "causal", "memory_mask") for form in masks.forms.values())
    projected, crash = _with_projection(search, guess, masks.plan)
    if crash:
        yield Binding(crash, options={"certain": True})
    options: dict[str, object] = {"causal": causal and not callers, "longest": longest(search, found.choice)}
    whole = replace(guess, body=projected.body())
    yield Binding(whole, options=options, remarks=remarks, keeps=keeps, plan=projected, choice=found.choice)

    # Given no mask, it may make one of its own, which a mask that hides nothing would replace.
    left_out = all(plan.values[argument] in (None, "None") for argument in plan.masks)
    if callers and left_out and causal and guess.body != masks.plan.body() and "True" in f"{guess.build}{guess.body}":
        yield Binding(guess, options={"causal": True}, remarks=[plan.layout, "given no mask"])
    elif masks.forms and left_out and any(not Scores(site).sees.all() for site in trial.sites or ()):
        opened = search.attempt(guess, masks.plan, "open", padding).sites or ()
        if all(Scores(site).sees.all() for site in opened):
            yield Binding(guess, remarks=[plan.layout, "given no mask"])


def _with_projection(search: Search, guess: Guess, plan: Plan) -> tuple[Plan, Guess | None]:
    """A model with `encode` and `decode` keeps its last linear map in a third method. Also that call, if it crashes."""
    functions = list(functions_of(type(search.bench.specimen(guess).module))) if len(plan.methods) > 1 else []
    crash = None
    for function in functions:
        name = function.__name__
        if re.search("proj|logit|head|out|linear|generator", name) and len(parameters(function)) == 2:
            wrapped = replace(plan, around=f"module.{name}({{}})")
            if (trial := search.attempt(guess, wrapped)).sites:
                return wrapped, None
            meant = name in ("project", "projection") and all(slot.role != "part" for slot in search.slots)
            meant &= not any(name in other.__code__.co_names for other in functions if other is not function)
            error = trial.run and trial.run.error
            if meant and error and "tuple" not in str(error) and not is_refusal(error):
                crash = trial.guess
    return plan, crash


def _meant_causal(found: Found, definition: Definition, built: object) -> bool:
    """A model on one sequence that feeds its own output back in a loop, or a class that says that it is causal."""
    assert found.plan and found.trial.run
    inputs = set(found.trial.guess.inputs)
    if inputs & {"memory", "source", "k"} or any(set(o) == {"True", "False"} for o in found.plan.alternatives.values()):
        return False
    ran = {call.name for call in found.trial.run.tape.stack.calls}
    claim = "(?<!non)(?<!non_)causal" + "|gpt" * ("tokens" in inputs)
    declared = any(re.search(claim, names.words(name)) for name in ran if name[:1].isupper())
    generates = re.search(r"(?s)\b(for|while)\b.*\bself(\.forward)?\(.*(multinomial|argmax).*cat\(", definition.source)
    switchable = any(
        slot == "causal"
        for function in definition.functions
        for slot in (p.name for p in parameters(function) if is_named(p))
    )
    return bool((declared and not switchable) or (generates and "tokens" in inputs and isinstance(built, nn.Module)))
