"""Watch the code's own decoding loop, and tell it which tokens to choose.

Each row of logits is replaced by one in which a different token wins. Any way of sampling takes that token, so what the
loop feeds next shows which row it read. The true logits are kept, to be compared with the whole pass's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec.observe.decoders import FIRST_WORD
from attnspec.subject import Place
from attnspec.trace.frames import Call
from attnspec.trace.remedies import Lenient
from attnspec.trace.tape import Tape
from attnspec.trace.vocabulary import PRODUCTS
from attnspec.trace.writes import memory_of

MOST_CALLS = 12
_MOST_WORDS = 37
_CHOSEN, _OTHERS = 10.0, -1e4


class TooManyCalls(BaseException):
    """Ends a long loop. It is no `Exception`, so the user's code does not catch it."""


@dataclass
class Vocabulary:
    """A language model's table of tokens and its projection to the vocabulary, each known by its address."""

    table: int
    projection: int
    words: int  # how many there are


class _Lookup(NamedTuple):
    table: Tensor
    ids: Tensor


def _lookup(op: str, args: Any) -> _Lookup | None:
    """The table and the ids, if the operation takes rows of a matrix by their ids."""
    match op, args:
        case "embedding", [Tensor() as ids, Tensor() as table, *_]:
            return _Lookup(table, ids)
        case "getitem", [Tensor() as table, Tensor() as ids] if table.dim() == 2 and table.is_floating_point():
            return _Lookup(table, ids)
    return None


class VocabularyFinder(Lenient):
    """Finds a language model's `Vocabulary` in a whole pass on these tokens."""

    def __init__(self, name: str, tokens: list[int]) -> None:
        super().__init__(name)
        self._tokens = tokens
        self._table: Tensor | None = None
        self.vocabulary: Vocabulary | None = None
        self.rows = 0  # of the logits

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().run(op, func, args, kwargs)
        lookup = _lookup(op, args)
        if lookup and self._table is None and lookup.ids.flatten().tolist() == self._tokens:
            self._table = lookup.table
        elif op in PRODUCTS and self._table is not None and result.size(-1) == len(self._table):
            matrices = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() == 2]
            if matrices:
                self.vocabulary = Vocabulary(memory_of(self._table), memory_of(matrices[-1]), len(self._table))
                self.rows = result.numel() // result.size(-1)
        return result


@dataclass
class ModelCall:
    """One call of the model."""

    fed: list[int]
    path: list[Call]  # the calls that lead to it, from the loop inward
    logits: Tensor | None = None  # (rows, words)
    winners: list[int] = field(default_factory=list)  # for each row, the token that was given the highest logit

    @property
    def loop(self) -> Call:
        return self.path[0]

    @property
    def line(self) -> Place:
        """Where the loop calls the model: the last line on the way that is in no `forward`."""
        return next((each for each in self.path if each.code.co_name in ("forward", "__call__")), self.path[-1]).made_at


class Steering(Lenient):
    """Notes each call of the model, and replaces its logits."""

    def __init__(self, name: str, vocabulary: Vocabulary, prompt: list[int]) -> None:
        super().__init__(name)
        self.vocabulary, self.prompt = vocabulary, prompt
        self.calls: list[ModelCall] = []
        self.steered: list[Tensor] = []

    def run(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        lookup = _lookup(op, args)
        if lookup and memory_of(lookup.table) == self.vocabulary.table:
            self.note_tokens(lookup.ids)
        elif op == "topk":
            args, kwargs = _within_the_vocabulary(args, kwargs)
        result = super().run(op, func, args, kwargs)
        if op in PRODUCTS and self.calls and result.size(-1) == self.vocabulary.words:
            memories = (memory_of(arg) for arg in args if isinstance(arg, Tensor))
            if self.vocabulary.projection in memories:
                return self._steered(result)
        return result

    def note_tokens(self, ids: Tensor) -> None:
        if len(self.calls) == MOST_CALLS:
            raise TooManyCalls
        chain = list(self.stack.here()[0].chain())
        self.calls.append(ModelCall(ids.flatten().tolist(), chain[-2::-1]))

    def _steered(self, logits: Tensor) -> Tensor:
        call = self.calls[-1]
        call.logits = logits.reshape(-1, self.vocabulary.words).clone()
        unused = list(self._unused_words()) or [FIRST_WORD]
        call.winners = [unused[row % len(unused)] for row in range(len(call.logits))]
        steered = torch.full_like(call.logits, _OTHERS)
        steered[range(len(steered)), call.winners] = _CHOSEN
        self.steered.append(steered.reshape(logits.shape))
        return self.steered[-1]

    def _unused_words(self) -> Iterator[int]:
        """The ids that the loop has not seen, shuffled so that a shift of ids is not taken for another row."""
        used = {*self.prompt, *(token for call in self.calls for token in call.fed)}
        words = range(FIRST_WORD, min(self.vocabulary.words, _MOST_WORDS))
        return (word for word in sorted(words, key=lambda word: -word * 11 % _MOST_WORDS) if word not in used)


class RecordedSteering(Steering, Tape):
    def note_tokens(self, ids: Tensor) -> None:
        super().note_tokens(ids)
        self.node(ids).ids = "tokens"  # the tape cannot tell by itself that these ids are tokens


def _within_the_vocabulary(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a top-k, cut down: a loop may keep the 50 likeliest words of a model built with fewer."""
    most = max(args[0].shape, default=1)
    if "k" in kwargs:
        return args, kwargs | {"k": min(kwargs["k"], most)}
    return (args[0], min(args[1], most), *args[2:]), kwargs
