"""Feed a model through its cache, in single steps or in chunks, and compare that with the whole pass."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate

from torch import Tensor

from attnspec.observe.decoders import Decoder, DecoderError, Feed, Inputs, Instance, asks_for, last_rows_error
from attnspec.observe.departures import Recording, Turn, first_departure
from attnspec.parts.steppings import SAME, Departure, Stepping, Way
from attnspec.subject import Place
from attnspec.trace.lines import Lines
from attnspec.trace.source import syntax_of
from attnspec.trace.tape import Tape

PADS = 2


class Steps:
    """The runs of one instance through its cache. Each raises DecoderError if the code raises."""

    def __init__(self, instance: Instance, whole: Decoder) -> None:
        """`whole` is the decoder whose whole pass gives the expected outputs."""
        self.instance, self.inputs = instance, whole.inputs(instance.sizes)
        self.length = instance.sizes.L
        self.whole = whole
        self.expected = cache(self._expected)

    @property
    def place(self) -> Place:
        return defined_at(self.instance.module, self.instance.name)

    def _expected(self, end: int) -> Tensor:
        with self.instance.running() as module:
            return self.whole.whole(module, self.inputs, end)

    def outputs(self, decoder: Decoder, feed: Feed, inputs: Inputs | None = None, again: bool = False) -> list[Tensor]:
        with self.instance.running(again=again) as module:
            if again and decoder.reset:
                decoder.reset(module)
            return decoder.stepped(module, inputs or self.inputs, feed)

    def errors(self, outputs: list[Tensor], feed: Feed) -> list[float]:
        """The error of each call."""
        return [self._error(output, end) for end, output in zip(accumulate(feed), outputs, strict=True)]

    def _error(self, output: Tensor, end: int) -> float:
        """The longest pass usually has the right outputs for every prefix, which saves a pass on each."""
        longest, samples = self.expected(self.length), self.instance.sizes.B
        if longest.shape[:2] == (samples, self.length) and last_rows_error(longest[:, :end], output, samples) < SAME:
            return 0.0
        return last_rows_error(self.expected(end), output, samples)

    def stepping(self, decoder: Decoder, way: Way, feed: Feed) -> Stepping:
        errors = self.errors(self.outputs(decoder, feed), feed)
        how = f"Fed {', '.join(map(str, feed[:-1]))} and {feed[-1]} tokens at a time"
        return Stepping(self.place, way, how, first_error(errors), cache(partial(self._departure, decoder, feed)))

    def _departure(self, decoder: Decoder, feed: Feed) -> Departure | None:
        turns = [Turn(end - count, end, count) for count, end in zip(feed, accumulate(feed), strict=True)]
        try:
            wholes = [whole_tape(self.instance, decoder, self.inputs, turn.end) for turn in turns]
            with Lines().noting() as lines:
                tape = recorded(self.instance, self.inputs, lambda module: decoder.stepped(module, self.inputs, feed))
        except DecoderError:
            return None
        return first_departure(Recording(tape, lines, turns, wholes))

    def again(self, decoder: Decoder) -> Stepping:
        """Feed the sequence after another one, and after the code's own reset."""
        feed, other = decoder.feed(self.length), {name: self.inputs[name].flip(1) for name in ("x", "tokens")}
        self.outputs(decoder, feed, self.inputs | other)
        with Lines().noting() as lines:
            outputs = self.outputs(decoder, feed, again=True)
        place = reset_at(self.instance.module, lines) or self.place
        return Stepping(place, "again", "After another sequence and a reset", first_error(self.errors(outputs, feed)))

    def padded(self, decoder: Decoder) -> Stepping:
        instance, tokens = self.instance, self.inputs["tokens"][0, :-PADS].tolist()
        plain, padded = instance.inputs_for(tokens), instance.inputs_for(tokens, PADS)
        with instance.running() as module:
            expected = decoder.whole(module, plain, len(tokens))
        with instance.running() as module:
            error = last_rows_error(expected, decoder.whole(module, padded, self.length), 1)

        def departure() -> Departure | None:
            tape, turn = whole_tape(instance, decoder, padded, self.length), Turn(0, len(tokens), self.length)
            whole = whole_tape(instance, decoder, plain, len(tokens))
            return first_departure(Recording(tape, Lines(), [turn], [whole], is_padded=True))

        return Stepping(self.place, "padded", f"With {PADS} tokens of padding on the left", error, cache(departure))


def observe_steps(instance: Instance, decoder: Decoder) -> Iterator[Stepping]:
    """Feed a prompt and steps, and if those are right, whatever else the code takes. This may raise DecoderError."""
    steps = Steps(instance, decoder)
    first = steps.stepping(decoder, "steps", decoder.feed(steps.length))
    yield first
    further: list[Callable[[], Stepping]] = []
    if decoder.takes == "chunks":
        further.append(partial(steps.stepping, decoder, "chunks", (2, steps.length - 2)))
    if decoder.reset:
        further.append(partial(steps.again, decoder))
    takes_padding = asks_for(decoder.recipe.call, "keep") and decoder.pads_left
    if takes_padding and not any(asks_for(loop, "keep") for loop in decoder.generate):  # else the loop is tried
        further.append(partial(steps.padded, decoder))
    for run in further if first.is_right else ():
        with suppress(DecoderError):  # it does not take that
            yield run()


def first_error(errors: list[float]) -> float:
    return next((error for error in errors if error >= SAME), 0.0)


def recorded(instance: Instance, inputs: Inputs, run: Callable[[object], object]) -> Tape:
    tape = Tape(instance.name)
    for name, tensor in inputs.items():
        tape.add_input(name, tensor)
    with instance.running(tape.start(run)) as module:
        run(module)
    return tape


def whole_tape(instance: Instance, decoder: Decoder, inputs: Inputs, end: int, training: bool = False) -> Tape:
    def run(module: object) -> object:
        instance.specimen.train(training)
        return decoder.whole(module, inputs, end)

    return recorded(instance, inputs, run)


def defined_at(function: object, name: str) -> Place:
    """The `def` line of a function, or of a module's `forward`."""
    code = getattr(getattr(function, "forward", function), "__code__", None)
    tree = code and syntax_of(code)
    return Place(name, code.co_filename, tree.lineno) if code and tree else Place(name)


def reset_at(module: object, lines: Lines) -> Place | None:
    """The model's own method for emptying its cache, if that has run."""
    for name in dir(type(module)):
        method = getattr(type(module), name, None) if name.lstrip("_").startswith(("reset", "clear")) else None
        if getattr(method, "__code__", None) in lines.entered:
            return defined_at(method, type(module).__name__)
    return None
