"""Check a run in this process: watch it, hold what was seen to the clauses, and fill the result record."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch

from attnspec.account.inventory import Inventory
from attnspec.checker import Verdict, quietly
from attnspec.loader import LoadError, Program
from attnspec.parts.watched import Script
from attnspec.result import Command, Component, Options, Result
from attnspec.rules import catalogue
from attnspec.subject import TORCH_KINDS, Place, Subject, joined
from attnspec.trace.errors import Unreadable
from attnspec.verify.judge import Judgement, judge_all
from attnspec.verify.readings import best_readings
from attnspec.watch.batches import Trained
from attnspec.watch.census import Census
from attnspec.watch.endings import UPDATES, Loops
from attnspec.watch.model import holder_of, observe_model
from attnspec.watch.scripts import as_main, excuse, execute, raised_at, told
from attnspec.watch.watcher import Watcher

# The copy of the model is given no padding, and the clauses on a real batch judge that.
_ON_PADDING = frozenset({"mask.padding", "mask.padded-keys", "model.padding"})
# One wrong mask can have any of these names, and the real batch knows best which, and where.
_WRONG_MASKS = frozenset(
    {
        "causal-missing",
        "causal-sees-future",
        "window-two-sided",
        "causal-flipped",
        "mask-inverted",
        "mask-added",
        "attention-batch-axis",
    }
)


def check_script(
    command: Command,
    options: Options,
    on_progress: Callable[[Result], None] = lambda _: None,
    on_status: Callable[[str], None] = lambda _: None,
) -> Result:
    """`on_progress` gets what there is so far, for a run that may be stopped."""
    process, judged = os.getpid(), 0

    def on_event() -> None:
        nonlocal judged
        loops.stop_trainers()
        counts = watcher.updating.count, watcher.passes, watcher.steps.linked
        on_status("running: {} updates, {} passes, {} decoding steps".format(*counts))
        if len(watcher.trained) > judged:
            judged = len(watcher.trained)
            on_progress(_verdict(command.target, watcher.subject(is_final=False), options).result())

    watcher = Watcher(steers=True, on_event=on_event)
    loops, own, reason = Loops(watcher), Subject(), None
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # the inside of a compiled model cannot be watched
    on_status("running")
    with as_main(command, loops):
        try:
            with watcher.watching():
                execute(command, own.notes)
            own.parts.append(("script", Script(Place(command.target))))
        except LoadError as error:
            return Result(command.target, options.strict, reason=str(error))
        except BaseException as error:  # the user's script may raise anything
            if os.getpid() != process:
                raise
            reason = _account_for(error, raised_at(error, command.target), own, excuse(error, watcher, loops))
        on_status("judging")
        watcher.updating.drop_state()
        torch.set_num_threads(1)  # tiny inputs are slower on several
        result = result_of(command.target, watcher, options, own)
    result.reason = reason or result.reason
    return result


def _account_for(error: BaseException, place: Place, own: Subject, excused: str | None) -> str | None:
    """Add the script's part, or give the reason why the run is incomplete."""
    if isinstance(error, SystemExit) and not error.code:
        own.parts.append(("script", Script(place)))
    elif excused:
        return f"The script {told(error)}{f' at {place.cited}' if place.line else ''}. {excused}"
    else:
        own.parts.append(("script", Script(place, told(error))))
    return None


class Monitor:
    """Watches until it has seen enough of training or of decoding."""

    _MOST_PASSES = 2000  # a first validation may come before either
    _STEPS = 8

    def __init__(self, options: Options) -> None:
        self._options, self._watcher = options, Watcher(steers=False, on_event=self._on_event)

    def watching(self) -> AbstractContextManager[None]:
        return self._watcher.watching()

    def _on_event(self) -> None:
        watcher = self._watcher
        has_decoded = watcher.sentences and watcher.steps.linked >= self._STEPS
        if watcher.updating.count >= UPDATES or has_decoded or watcher.passes >= self._MOST_PASSES:
            watcher.stop()

    def result(self, target: str) -> Result:
        return result_of(target, self._watcher, self._options, Subject())


def result_of(target: str, watcher: Watcher, options: Options, own: Subject) -> Result:
    with quietly():
        seen = joined([watcher.subject(), own])
        verdict = _verdict(target, seen, options)
        has_wrong_mask = any(d.cause.name in _WRONG_MASKS for j in verdict.judgements.values() for d in j.diagnoses)
        wants_model = any(c.kind in TORCH_KINDS and c.selected(options.select) for c in catalogue().values())
        for trained in _one_for_each_model(watcher) if wants_model else ():
            for model, judgements in _judged_model(trained, watcher.census, options):
                verdict.add(model, _beside_the_run(judgements, has_wrong_mask))
    result = verdict.result()
    _say_what_was_not_seen(result, seen, watcher)
    return result


def _one_for_each_model(watcher: Watcher) -> list[Trained]:
    """Where attention runs along the batch, all else would seem wrong as well."""
    by_class = {each.call and type(each.call.module): each for each in reversed(watcher.trained.values())}
    return [each for each in by_class.values() if not (each.batch.sight and each.batch.sight.is_along_the_batch)]


def _judged_model(trained: Trained, census: Census, options: Options) -> Iterator[tuple[Subject, list[Judgement]]]:
    """With training's own call; or, if that cannot be repeated, bound as `attnspec.check` binds an instance."""
    try:
        model = observe_model(trained)
    except Unreadable as error:
        holder = holder_of(trained, census)
        home = sys.modules.get(type(holder).__module__)
        if holder is not None and home is not None:
            inventory = Inventory([Program([home], [home])], instance=holder)
            yield from ((each.subject, each.judgements) for each in best_readings(inventory.offers(), options))
            return
        why = f"Its layers were not read, since {error}. Give its file to `attnspec check`."
        model = Subject([Component("the model", "model", False, why)])
    yield model, judge_all(model, options.select)


def _verdict(target: str, seen: Subject, options: Options) -> Verdict:
    names = {"labels": "loss", "updates": "training loop", "sentence": "decoding loop"}
    components = [Component(part.place.component, names[kind], True) for kind, part in seen.parts if kind in names]
    verdict = Verdict(target, options)
    verdict.add(joined([Subject(components), seen]), judge_all(seen, options.select))
    return verdict


def _beside_the_run(judgements: list[Judgement], has_wrong_mask: bool) -> list[Judgement]:
    for judgement in judgements if has_wrong_mask else ():
        judgement.diagnoses = [each for each in judgement.diagnoses if each.cause.name not in _WRONG_MASKS]
    return [judgement for judgement in judgements if judgement.clause.id not in _ON_PADDING]


def _say_what_was_not_seen(result: Result, seen: Subject, watcher: Watcher) -> None:
    has_updates, has_decoding = bool(seen.of("updates")), bool(seen.of("sentence"))
    if not watcher.has_attention:
        result.reason = "No attention was seen to run. The inside of a compiled or scripted model cannot be watched."
    elif watcher.updating.backwards and not has_updates:
        result.reason = f"No update was seen, after {watcher.updating.backwards} backward passes: nothing steps."
    elif not has_updates and not has_decoding:
        result.reason = "Neither an update nor any decoding was seen."
    elif not has_updates:
        result.notes.append(
            "No update was seen, so decoding was not compared with training, and the model's layers were not read: "
            "`attnspec check` reads those."
        )
    elif not watcher.trained:
        result.reason = (
            "No loss was seen that is computed from tokens through attention, so only the updates were checked."
        )
    if has_updates and not has_decoding:
        result.notes.append("No decoding was seen.")
