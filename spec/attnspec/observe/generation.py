"""Compare each step of the code's own decoding loop with the whole pass on the same prefix."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice, pairwise, takewhile
from math import inf

from torch import Tensor

from attnspec.errors import describe
from attnspec.observe.decoders import FIRST_WORD, Call, Decoder, DecoderError, Instance, asks_for, last_rows_error
from attnspec.observe.departures import Recording, Turn, first_departure
from attnspec.observe.steering import MOST_CALLS, RecordedSteering, Steering, TooManyCalls, Vocabulary, VocabularyFinder
from attnspec.observe.steppings import PADS, first_error, reset_at, whole_tape
from attnspec.parts.model import Failure, Run
from attnspec.parts.steppings import SAME, Departure, Stepping, Way
from attnspec.parts.watched import Reading, Sentence
from attnspec.subject import Part, Place
from attnspec.trace.errors import is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.lines import Lines
from attnspec.trace.source import syntax_of
from attnspec.trace.syntax import last_name, written_at
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import PICKS

PROMPT, OTHER_PROMPT = [FIRST_WORD + 1, FIRST_WORD + 3, FIRST_WORD], [FIRST_WORD + 2, FIRST_WORD + 5, FIRST_WORD + 4]
MOST_CHOICES = 3
_FEWEST_WORDS = 20  # a smaller vocabulary has too few tokens to give each row of logits its own


@dataclass
class Choice:
    """One token that the loop has chosen."""

    number: int  # of the call whose logits it read
    row: int  # of those logits
    prefix: list[int]  # the tokens that it follows


class LanguageModel:
    """An instance, with the logits that its whole pass gives. Raises DecoderError if it has none."""

    def __init__(self, instance: Instance, decoder: Decoder) -> None:
        self.instance, self.decoder = instance, decoder
        finder = VocabularyFinder(instance.name, PROMPT)
        with instance.running(finder) as module:
            decoder.whole(module, instance.inputs_for(PROMPT), len(PROMPT))
        if not finder.vocabulary or finder.vocabulary.words < _FEWEST_WORDS:
            raise DecoderError("its whole pass does not score the words of its table of tokens")
        self.vocabulary: Vocabulary = finder.vocabulary
        self.scores_every_position = finder.rows == len(PROMPT)
        self.own_dropouts = {dropout.place for dropout in finder.dropouts if dropout.active}
        self.logits_after = cache(self._logits_after)

    @cached_property
    def ignores_the_newest(self) -> bool:
        """Whether the one row of logits that it gives is that of an earlier position."""
        if self.scores_every_position:
            return False
        shorter, longer = (self.logits_after(tuple(prefix))[-1:] for prefix in (PROMPT[:-1], PROMPT))
        return last_rows_error(shorter, longer, 1) < SAME

    def _logits_after(self, prefix: tuple[int, ...]) -> Tensor:
        steering, inputs = Steering(self.instance.name, self.vocabulary, []), self.instance.inputs_for(list(prefix))
        with self.instance.running(steering) as module:
            self.decoder.whole(module, inputs, len(prefix))
        logits = steering.calls[-1].logits
        if logits is None:
            raise DecoderError("its whole pass gives no logits")
        return logits


class Generation:
    """One run of a loop on one prompt. Raises DecoderError if that does not reach the model."""

    def __init__(
        self,
        model: LanguageModel,
        generate: Call,
        prompt: list[int] = PROMPT,
        pads: int = 0,
        again: bool = False,
        mode: type[Steering] = Steering,
    ) -> None:
        self.model, self.generate, self.prompt, self.pads = model, generate, prompt, pads
        self.steering = mode(model.instance.name, model.vocabulary, prompt)
        self.has_ended = False
        self.raised: BaseException | None = None
        inputs = model.instance.inputs_for(prompt, pads)
        given = {name: inputs[name] for name in ("tokens", "keep") if asks_for(generate, name)}
        self.calls = self.steering.calls
        try:
            with suppress(TooManyCalls), model.instance.running(self.steering.start(generate), again) as module:
                result = generate(module, **given)
                if inspect.isgenerator(result):
                    list(islice(result, MOST_CALLS))
                self.has_ended = True
        except DecoderError as failure:  # what it did before may still be judged, as when it only fails to print
            self.raised = failure.__cause__
        if not self.calls or not any(call.winners for call in self.calls):
            raise DecoderError("it does not call the model") from self.raised

    @cached_property
    def crash(self) -> Failure | None:
        """The error, if the loop fails to unpack the model's first result. No guessed argument can cause that."""
        if not isinstance(self.raised, AttributeError | ValueError) or len(self.calls) > 1 or is_refusal(self.raised):
            return None
        place, line = raised_at(self.raised, self.model.instance.name), self.calls[0].line
        written = written_at(place)
        is_on_the_result = written and not isinstance(written.node, ast.Call) and place == line
        return Failure(place, describe(self.raised)) if is_on_the_result and self.calls[0].fed == self.prompt else None

    def can_be_judged(self) -> bool:
        return bool(self.crash) or self.repeats_itself or self.is_understood

    @cached_property
    def choices(self) -> list[Choice]:
        """The loop's first few choices, for as long as it has one sequence that grows by one chosen token a call."""
        choices: list[Choice] = []
        prefix: list[int] = []
        seen = {0, *self.prompt}
        for number, (call, following) in enumerate(pairwise(self.calls)):
            seen |= set(call.fed)
            fresh = [token for token in following.fed if token not in seen]
            if not fresh and not choices:
                continue  # the prompt is fed in several calls
            if len(fresh) != 1 or call.winners.count(fresh[0]) != 1 or len(choices) == MOST_CHOICES:
                break
            row = call.winners.index(fresh[0])
            prefix = prefix or self._first_prefix(number, row)
            if not prefix or not self._is_plainly_fed(number, prefix):
                break
            choices.append(Choice(number, row, prefix))
            prefix = [*prefix, fresh[0]]
        return choices

    def _first_prefix(self, number: int, row: int) -> list[int]:
        """The prompt, with any start or end token that the loop adds. Empty if it is not fed in one piece."""
        call = self.calls[number]
        fed = [token for each in self.calls[:number] for token in each.fed] + call.fed
        if self.prompt[-1] not in fed or call.fed.count(self.prompt[-1]) > 1:
            return []
        unread = len(call.winners) - 1 - row
        behind = fed[len(fed) - fed[::-1].index(self.prompt[-1]) : len(fed) - unread]
        front = list(takewhile(lambda token: token not in self.prompt, fed))[self.pads :]
        return front + self.prompt + behind if len(front) < 2 and len(behind) < 2 else []

    def _is_plainly_fed(self, number: int, prefix: list[int]) -> bool:
        """Whether this call gets the whole prefix, or its last few tokens after a prompt.

        A loop that crops its context or fills in blanks does neither.
        """
        call = self.calls[number]
        fed = call.fed[self.pads :] if len(call.fed) > 1 else call.fed
        is_a_step = len(fed) == 1 or any(len(earlier.fed) - self.pads > len(fed) for earlier in self.calls[:number])
        return (is_a_step and fed == prefix[-len(fed) :]) or fed[: len(prefix)] == prefix

    @property
    def repeats_itself(self) -> bool:
        """Whether it feeds the prompt over and over, and none of the tokens that it is told to choose."""
        return len(self.calls) > 2 and all(call.fed == self.prompt and call.winners for call in self.calls)

    @property
    def is_understood(self) -> bool:
        return len(self.choices) > 1

    @property
    def is_fed_singly(self) -> bool:
        return all(len(call.fed) == 1 for call in self.calls)

    @property
    def is_cached(self) -> bool:
        return any(len(self.calls[choice.number].fed) < len(choice.prefix) for choice in self.choices)

    @property
    def place(self) -> Place:
        return self.calls[self.choices[-1].number if self.choices else 0].line

    def _error(self, choice: Choice, position: int) -> float:
        """How far the row that it read lies from the whole pass's logits at this position."""
        logits = self.calls[choice.number].logits
        assert logits is not None
        read, longest = logits[choice.row][None], self.choices[-1].prefix
        every = self.model.logits_after(tuple(longest))
        if len(every) == len(longest) and last_rows_error(every[position][None], read, 1) < SAME:
            return 0.0  # which saves a pass on each prefix
        return last_rows_error(self.model.logits_after(tuple(choice.prefix[: position + 1]))[-1:], read, 1)

    def position_read(self, choice: Choice) -> int:
        """The position whose logits the loop read. It is known from the row's index, or else by comparing logits."""
        call, newest = self.calls[choice.number], len(choice.prefix) - 1
        if len(call.winners) == len(call.fed) and (token := call.fed[choice.row]) in choice.prefix:
            return choice.prefix.index(token)
        order = range(newest + 1) if self.model.ignores_the_newest else range(newest, -1, -1)
        equal = (position for position in order if self._error(choice, position) < SAME)
        return next(equal, newest)

    @cached_property
    def error(self) -> float:
        return first_error([self._error(choice, self.position_read(choice)) for choice in self.choices])

    def _recorded(self) -> "Generation":
        """The same run once more, with a tape."""
        return Generation(self.model, self.generate, self.prompt, self.pads, mode=RecordedSteering)

    def departure(self, blames_loop: bool) -> Departure | None:
        """How the loop's calls depart from the whole pass.

        A model may leave its mask out in evaluation mode, so the whole pass is tried in training mode too.
        """
        if found := self._departure(blames_loop, training=False):
            return found
        found = self._departure(blames_loop, training=True)
        return found if found and found.symptom == "future" else None

    def _departure(self, blames_loop: bool, training: bool) -> Departure | None:
        last, turns = self.choices[-1], list[Turn]()
        for call in self.calls[: last.number + 1]:
            end = 1 + max((last.prefix.index(token) for token in call.fed if token in last.prefix), default=0)
            turns.append(Turn(turns[-1].end if turns else 0, end, len(call.fed), call.line))
        instance, inputs = self.model.instance, self.model.instance.inputs_for(last.prefix)
        try:
            wholes = [whole_tape(instance, self.model.decoder, inputs, turn.end, training) for turn in turns]
            with Lines().noting() as lines:
                tape = self._recorded().steering
        except DecoderError:
            return None
        assert isinstance(tape, RecordedSteering)
        return first_departure(Recording(tape, lines, turns, wholes, bool(self.pads), blames_loop))

    def stepping(self, way: Way, how: str, blames_loop: bool) -> Stepping:
        return Stepping(self.place, way, how, self.error, cache(partial(self.departure, blames_loop)))

    def readings(self) -> list[Reading]:
        found = [(choice, self.position_read(choice)) for choice in self.choices]
        wrong = [choice for choice, position in found if position != len(choice.prefix) - 1]
        place = self._recorded().row_picked_at(wrong[0].number) if wrong else self.place
        return [Reading(place, len(choice.prefix) - 1, [position]) for choice, position in found]

    def row_picked_at(self, number: int) -> Place:
        """Where one position is taken: from a call's logits, or else from what they are computed from."""
        tape, call = self.steering, self.calls[number]
        assert isinstance(tape, RecordedSteering)
        picks = [node for node in tape.nodes if _picks_one_of(len(call.fed), node)]
        logits = tape.known(tape.steered[sum(bool(earlier.winners) for earlier in self.calls[:number])])
        if len(call.winners) > 1:
            return next((node.place for node in picks if any(map(node.follows, logits))), self.place)
        earlier = [node for node in picks if node.roots and logits and node.number < logits[0].number]
        return earlier[-1].place if earlier else self.place

    @property
    def defined_at(self) -> Place:
        """The `def` line of the loop's function."""
        call = self.calls[0].loop
        tree = syntax_of(call.code)
        return Place(call.name, call.code.co_filename, tree.lineno if tree else call.code.co_firstlineno)


def _picks_one_of(count: int, node: Node) -> bool:
    return node.op in PICKS and node.parents[0].value.numel() == node.value.numel() * count


def observe_generation(model: LanguageModel, generate: Call, blames_loop: bool) -> Iterator[tuple[str, Part]]:
    """The parts that one decoding loop shows. This raises DecoderError if the loop cannot be followed.

    `blames_loop` says that the model's cache is right when it is called in another way.
    """
    run = Generation(model, generate)
    if run.crash:
        yield "run", Run(run.place, run.crash)
        return
    if run.repeats_itself:
        yield "sentence", Sentence(run.place, [], False, loses="newest")
        return
    if not run.is_understood:
        raise DecoderError("it does not feed the model the tokens that it chooses, one by one")
    with Lines().noting() as lines:
        second = _second_error(run)
    readings = run.readings()
    misreads = any(reading.newest not in reading.read for reading in readings)
    if misreads:  # one miss is no proof
        readings += Generation(model, generate, OTHER_PROMPT).readings()
    yield "sentence", _sentence(run, readings)
    if misreads:
        return

    name = run.calls[0].loop.code.co_name
    yield "stepping", run.stepping("generate", f"In `{name}`", blames_loop)
    if run.error:
        return
    if second is not None:
        place = reset_at(model.instance.module, lines) or run.defined_at
        yield "stepping", Stepping(place, "again", f"In a second call of `{name}`", second)
    if asks_for(generate, "keep") and (padded := _with_left_padding(run, name, blames_loop)):
        yield "stepping", padded


def _sentence(run: Generation, readings: list[Reading]) -> Sentence:
    dropping = (each for each in run.steering.dropouts if each.active and each.rate)
    dropouts = [(each.place, each.rate) for each in dropping if each.place not in run.model.own_dropouts]
    return Sentence(_mode_set_at(run) if dropouts else run.place, dropouts, bool(dropouts), readings)


def _with_left_padding(first: Generation, name: str, blames_loop: bool) -> Stepping | None:
    """The loop `name` on a prompt with padding in front. None if it does not take that."""
    how = f"In `{name}`, with {PADS} tokens of padding on the left"
    try:
        padded = Generation(first.model, first.generate, pads=PADS)
        return padded.stepping("generate padded", how, blames_loop) if padded.is_understood else None
    except DecoderError:
        return None


def _second_error(first: Generation) -> float | None:
    """The error of a second run, on the instance as the first has left it.

    None if no cache could carry anything over.
    """
    if not first.has_ended or not first.is_cached:
        return None
    try:
        second = Generation(first.model, first.generate, OTHER_PROMPT, again=True)
    except DecoderError as failure:
        error = failure.__cause__
    else:
        if second.is_understood:
            return second.error
        error = second.raised
    return inf if error and not is_refusal(error) else None


def _mode_set_at(run: Generation) -> Place:
    """The loop's call of `train`, if it has one."""
    function = run.defined_at
    tree = syntax_of(run.calls[0].loop.code)
    calls = (node for node in ast.walk(tree or ast.Pass()) if isinstance(node, ast.Call))
    lines = [node.lineno for node in calls if last_name(node.func) == "train"]
    return Place(function.component, function.file, min(lines)) if lines else run.place
