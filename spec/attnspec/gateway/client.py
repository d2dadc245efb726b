"""Hold a gateway client or a config reader to the clauses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnspec.callables import Parts, offered_at
from attnspec.gateway.cases import Case, table
from attnspec.gateway.stubs import Outcome, attempt, play
from attnspec.rules import NotApplicable
from attnspec.subject import Offer, Part, Place


@dataclass
class ClientPart:
    place: Place
    calls: Mapping[str, Callable[[Path], Any]]
    cause: Callable[[Any], str | None]
    _played: dict[str, Outcome] = field(default_factory=dict, repr=False)

    def play(self, case: Case) -> Outcome:
        """Each case runs once, however many clauses look at it."""
        call = self.calls.get(case.get("call", "chat"))
        if call is None:
            raise NotApplicable
        if repr(case) not in self._played:
            self._played[repr(case)] = play(call, case)
        return self._played[repr(case)]

    def expect(self, case: Case) -> Outcome:
        """Play a case, and assert that the stub was hit if and only if it has a reply."""
        outcome = self.play(case)
        if case["replies"]:
            assert outcome.sent, f"{_name(case)} Nothing was sent; the call {self._end(outcome)}."
        else:
            assert not outcome.sent, f"{_name(case)} A request was sent, and none should be."
        return outcome

    def conform(self, case: Case) -> Outcome:
        """Assert all that a case says. The client's own text is never quoted: it may hold the user's real key."""
        outcome = self.expect(case)
        seen = f"{_name(case)} The call {self._end(outcome)}"
        if "cause" in case:
            named = outcome.error is not None and self.cause(outcome.error) == case["cause"]
            assert named, f"{seen}, but should fail with the cause {case['cause']!r}."
            for words in case.get("mentions", ()):
                assert words.lower() in outcome.message.lower(), f"{seen}, but its message should mention {words!r}."
        else:
            right = outcome.error is None and _plain(outcome.value) == case["returns"]
            assert right, f"{seen}, but should return {case['returns']!r}."
        return outcome

    def _end(self, outcome: Outcome) -> str:
        if outcome.error is None:
            return f"returned a {type(outcome.value).__name__}"
        return f"raised {type(outcome.error).__name__} (cause {self.cause(outcome.error)!r})"


def _name(case: Case) -> str:
    return f"Case {case['id']}: {case['comment']}" if "comment" in case else f"Case {case['id']}."


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass
class ConfigPart:
    place: Place
    load: Callable[[Path], Mapping[str, Any] | None]

    def read(self, name: str, content: str | bytes | None) -> Outcome:
        """Load a file of that name and content; with None, a file that is not there."""
        contents = {} if content is None else {name: content.encode() if isinstance(content, str) else content}
        return attempt(self.load, name, contents, Outcome())


def client(
    chat: Callable[[Path, str], str] | None = None,
    *,
    logprobs: Callable[[Path, str, int], Sequence[Sequence[tuple[str, float]]]] | None = None,
    embed: Callable[[Path, list[str]], Sequence[Sequence[float]]] | None = None,
    cause: Callable[[Any], str | None] = lambda error: getattr(error, "cause", None),
    config: Callable[[Path], Mapping[str, Any] | None] | None = None,
) -> Offer:
    """Offer a client, a config reader, or both. Each function gets a config file's path and starts afresh from it.

    `chat(path, prompt)` returns the answer; `logprobs(path, prompt, top)` the top (token, log-probability) pairs at
    each position; `embed(path, texts)` one row for each text. `cause(error)` gives what they raised one of the names
    in gateway.json. `config(path)` returns the sizes by the paper's names, or None without a model section.
    """
    if not (chat or (config and not logprobs and not embed)):
        raise TypeError("attnspec.client needs a chat function, or a config function alone")
    parts: list[tuple[str, Part]] = [("config", ConfigPart(offered_at(config, "config"), config))] if config else []
    if chat:
        calls: dict[str, Callable[[Path], Any]] = {"chat": lambda path: chat(path, table()["prompt"])}
        if logprobs:
            calls["logprobs"] = lambda path: logprobs(path, table()["prompt"], table()["top_logprobs"])
        if embed:
            calls["embed"] = lambda path: embed(path, list(table()["inputs"]))
        parts.append(("client", ClientPart(offered_at(chat, "chat"), calls, cause)))
    return Parts(parts)
