"""Read what a gateway sent: a result, or the cause of its absence."""

import json
import math
import re
import reprlib
import time
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from attnref import failures
from attnref.keys import Censor

ROUNDING = 0.01  # a server that computes in bfloat16 takes a sum of probabilities this far past 1

# The protocol has no status for these. one-api and new-api, which many gateways run, word them in English or Chinese.
SPENT = (
    r"insufficient.(\w+.)?(quota|balance|credit)|current quota|quota.{0,20}(exhausted|exceeded)"
    r"|(quota|balance|credit).{0,20}(not enough|insufficient|too low)|pre_consume_token_quota_failed"
    r"|余额|餘額|额度|額度|欠费"
)
NO_CHANNEL = r"no available channel for|[无無]可用[渠管]道"

# The first row whose status and words both match names the cause.
REFUSALS: list[tuple[str, str, type[failures.GatewayError]]] = [
    ("...", "local proxy failed", failures.LocalProxy),
    ("3..", "", failures.Redirect),
    ("407", "", failures.ProxyFailed),
    ("40[13]", "oauth", failures.OAuth),
    ("402", "", failures.Quota),
    ("4..", SPENT, failures.Quota),
    ("401", "", failures.Unauthorized),
    ("403", "", failures.Forbidden),
    ("408", "", failures.Timeout),
    ("429", "", failures.RateLimit),
    ("[45]..", NO_CHANNEL, failures.NoChannel),
    ("[45]..", r"model.{0,80}not.(found|exist)|(unknown|invalid|no such).model|模型不存在", failures.UnknownModel),
    ("4..", r"unsupported parameter\W+max_tokens|use\W+max_completion_tokens", failures.MaxTokensRejected),
    ("40[45]", "", failures.NotFound),
    ("5..", "", failures.ServerError),
    ("[^2]..", "", failures.Rejected),
]


@dataclass(frozen=True)
class Answer:
    text: str
    cut_short: bool
    prompt_tokens: int | None
    completion_tokens: int | None
    top: list[list[tuple[str, float]]]  # for each position, the likeliest tokens and their log-probabilities


def _at(value: Any, *path: str | int, kind: Any = object) -> Any:
    """The value at a path into JSON, or None if it is absent or of another kind."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value if isinstance(value, kind) else None


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else None


def _timestamp(text: str) -> float | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


class Reply:
    def __init__(self, response: httpx2.Response, request: str, censor: Censor) -> None:
        self._response, self._request, self._censor = response, request, censor
        try:
            self._body, self._is_json = json.loads(response.content, parse_int=float), True
        except (ValueError, RecursionError):
            self._body, self._is_json = None, False

    def failure(self) -> failures.GatewayError | None:
        """Whatever is wrong before the kind of request matters."""
        response = self._response
        error = _at(self._body, "error")
        if response.is_success and self._is_json and not error:
            return None
        words = self._censor(response.text[:10_000]) + self._said()
        wait = f"; it asks for a wait of {self.wait():g} s" if self.wait() else ""
        for status, pattern, kind in REFUSALS:
            if re.fullmatch(status, str(response.status_code)) and re.search(pattern, words, re.IGNORECASE):
                return self._failed(kind, self._said() + wait)
        if error:
            return self._failed(failures.ErrorInReply, f" and an error{self._said()}")
        form = "HTML in place of JSON" if response.text.lstrip().startswith("<") else "no valid JSON"
        return self._failed(failures.NotJson, f" and {form}{self._said()}")

    def wait(self) -> float:
        """The seconds that the reply asks for before a retry, or 0."""
        headers = self._response.headers
        asked = headers.get("retry-after", "")
        if milliseconds := _number(headers.get("retry-after-ms", "")):
            return milliseconds / 1000
        if until := _timestamp(asked):
            now = _timestamp(headers.get("date", "")) or time.time()  # the server's clock, since ours may be off
            return max(until - now, 0)
        return _number(asked) or 0

    def answer(self, with_top: bool) -> Answer:
        choice = _at(self._body, "choices", 0, kind=dict)
        if not choice:
            raise self._failed(failures.NoChoices, f" and no choices{self._said()}")
        text, reason = _at(choice, "message", "content", kind=str) or "", _at(choice, "finish_reason")
        refusal = _at(choice, "message", "refusal", kind=str)
        if refusal and not text.strip():
            raise self._failed(failures.Declined, f" and a refusal: {self._censor.quote(refusal)}")
        if not text.strip():
            why = self._censor.quote(str(reason or "none given"))
            raise self._failed(failures.EmptyAnswer, f" and an empty answer, with the reason {why}")
        counts = (_at(self._body, "usage", name, kind=float) for name in ("prompt_tokens", "completion_tokens"))
        prompt, completion = (int(count) if count is not None and math.isfinite(count) else None for count in counts)
        return Answer(self._censor(text), reason == "length", prompt, completion, self._top(choice) if with_top else [])

    def embeddings(self, inputs: int) -> list[list[float]]:
        data = _at(self._body, "data", kind=list) or []
        by_index = {_at(item, "index", kind=float): _at(item, "embedding", kind=list) for item in data}
        rows = [by_index.get(index) or [None] for index in range(inputs)]
        numeric = all(isinstance(value, float) and math.isfinite(value) for row in rows for value in row)
        if len(data) != inputs or not numeric or len(set(map(len, rows))) != 1:
            raise self._failed(failures.BadEmbeddings, f", but not {inputs} rows of numbers of one width")
        return rows

    def _top(self, choice: dict[str, Any]) -> list[list[tuple[str, float]]]:
        positions = _at(choice, "logprobs", "content", kind=list) or []
        tops = [_at(position, "top_logprobs", kind=list) for position in positions]
        if not tops or not all(tops):
            raise self._failed(failures.NoLogprobs, ", but no top log-probabilities")
        found = [[(self._censor(str(_at(t, "token"))), _at(t, "logprob", kind=float)) for t in top] for top in tops]
        for position, top in enumerate(found, 1):
            numbers = [logprob for _, logprob in top]
            if not all(n is not None and n <= ROUNDING for n in numbers) or sum(map(math.exp, numbers)) > 1 + ROUNDING:
                detail = f"no softmax gives the log-probabilities {reprlib.repr(numbers)} at position {position}"
                raise self._failed(failures.NotSoftmax, f", but {detail}: their probabilities must sum to at most 1")
        return found

    def _said(self) -> str:
        """The most telling part of the reply, quoted."""
        response, body = self._response, self._body
        title = re.search(r"<title>([^<]*)", response.text, re.IGNORECASE)
        said = (
            response.headers.get("location")
            or _at(body, "error", "message", kind=str)
            or _at(body, "error_description", kind=str)
            or _at(body, "error", kind=str)
            or (title[1] if title else response.text)
        )
        return f": {self._censor.quote(said)}" if said.strip() else ""

    def _failed(self, kind: type[failures.GatewayError], detail: str) -> failures.GatewayError:
        return kind(f"{self._request} got status {self._response.status_code}{detail}.")
