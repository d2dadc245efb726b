"""A client for an OpenAI-compatible gateway: chat, log-probabilities and embeddings."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Thread
from typing import Any

import httpx2
import openai
from openai.resources.chat import Completions
from openai.resources.embeddings import Embeddings

from attnref import failures
from attnref.config import Config
from attnref.keys import Censor, find_key, key_in_file
from attnref.replies import Answer, Reply
from attnref.route import find_route, is_loopback

BACKOFF = (0.25, 0.5)  # seconds before each retry, unless the reply asks for longer
LONGEST_WAIT = 5.0
SIGN_IN_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.|ya29\.|sk-ant-oat")  # some gateways' keys are JWTs, so it is sent

Send = Callable[[openai.OpenAI], Any]


class _Sdk(openai.OpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """These alone: the SDK's own would add whatever the OPENAI_* variables hold."""
        json = "application/json"
        return {
            "Accept": json,
            "Content-Type": json,
            "User-Agent": self.user_agent,
            "Authorization": f"Bearer {self.api_key}",
        }


class Client:
    """Every failure is a failures.GatewayError with nothing chained to it, since the SDK's errors may hold the key.

    `folder` is where .env is looked for: the config's own. A .env that cannot be read is a ConfigError.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._api = config.api
        self.route = find_route(config.api.base_url, config.api.allow_http)
        self.model = (config.api.model or "").strip()
        if not self.model:
            raise failures.BadSetting("No model is named.")
        self.embedding_model = config.api.embedding_model or self.model
        # Reasoning models reject max_tokens, and older servers know no other name.
        self.limit_name = "max_completion_tokens" if config.api.max_completion_tokens else "max_tokens"
        self._limit = config.api.max_completion_tokens or config.api.max_tokens
        self.key = find_key(config, folder, config.env.key_name or _usual_variable(self.route.url.host))
        proxy = self.route.proxy
        self.censor = Censor([self.key.value, key_in_file(config), *(proxy.secrets if proxy else ())])

    def chat(self, prompt: str, top_logprobs: int = 0) -> Answer:
        options: dict[str, Any] = {"logprobs": True, "top_logprobs": top_logprobs} if top_logprobs else {}
        options |= {"messages": [{"role": "user", "content": prompt}], self.limit_name: self._limit}
        reply = self._call(
            "chat/completions",
            self.model,
            lambda sdk: Completions(sdk).with_raw_response.create(model=self.model, **options),
        )
        return reply.answer(bool(top_logprobs))

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        model = self.embedding_model
        reply = self._call(
            "embeddings",
            model,
            lambda sdk: Embeddings(sdk).with_raw_response.create(model=model, input=[*texts], encoding_format="float"),
        )
        return reply.embeddings(len(texts))

    def _call(self, endpoint: str, model: str, send: Send) -> Reply:
        """Retry a rate limit or a 5xx while the timeout allows. The SDK's own retries know no deadline."""
        request = self.censor(f"POST {self.route.url}/{endpoint}{self.route.via} (model {model}, ")
        request += f"key from {self.key.source})"
        deadline = time.monotonic() + self._api.timeout
        backoff = iter(BACKOFF)
        while True:
            response = self._exchange(send, deadline - time.monotonic())
            if isinstance(response, Exception):
                raise self._unanswered(request, response)
            reply = Reply(response, request, self.censor)
            failure = reply.failure()
            if failure is None:
                return reply
            if isinstance(failure, failures.Unauthorized) and SIGN_IN_TOKEN.match(self.key.value):
                raise failures.OAuth(failure.problem)
            wait = max(next(backoff, float("inf")), reply.wait())
            passing = isinstance(failure, failures.RateLimit | failures.ServerError)
            if not passing or wait > min(LONGEST_WAIT, (deadline - time.monotonic()) / 2):
                raise failure
            time.sleep(wait)

    def _exchange(self, send: Send, seconds: float) -> httpx2.Response | Exception:
        """One request, on a thread that can be left behind: socket timeouts bound neither DNS nor a dripping body."""
        outcome: list[httpx2.Response | Exception] = [TimeoutError()]

        def exchange(sdk: openai.OpenAI) -> None:
            try:
                outcome.append(send(sdk).http_response)
            except openai.APIStatusError as error:
                outcome.append(error.response)
            except Exception as error:
                outcome.append(error)

        with httpx2.Client(transport=self.route.transport()) as http:
            url = self.route.url
            sdk = _Sdk(api_key=self.key.value, base_url=url, timeout=seconds, max_retries=0, http_client=http)
            thread = Thread(target=exchange, args=[sdk], daemon=True)
            thread.start()
            thread.join(seconds)
            return outcome[-1]

    def _unanswered(self, request: str, error: Exception) -> failures.GatewayError:
        if isinstance(error, TimeoutError | openai.APITimeoutError):
            return failures.Timeout(f"{request} timed out: no whole reply in {self._api.timeout:g} s.")
        reason = str(error.__cause__ or error)
        kind: type[failures.GatewayError] = failures.Tls if "SSL" in reason else failures.Unreachable
        if self.route.proxy and "CERTIFICATE" not in reason:
            kind = failures.ProxyFailed
        return kind(f"{request} could not get through: {self.censor.quote(reason)}.")


def _usual_variable(host: str) -> str:
    """For a config that names none. The tutorials' key must not go to some other company's gateway."""
    return "TAOTOKEN_API_KEY" if "taotoken" in host.split(".") or is_loopback(host) else "GATEWAY_API_KEY"
