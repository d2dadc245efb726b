"""The ways in which a call to a gateway fails: a class for each cause, and a subclass where the remedy differs."""

from typing import ClassVar


class GatewayError(Exception):
    """Made with one sentence on what happened, which holds no secret."""

    cause: ClassVar[str]
    remedy: ClassVar[str]

    def __init_subclass__(cls, cause: str) -> None:
        cls.cause = cause

    @property
    def problem(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.cause}: {self.problem} {self.remedy}"


class BadSetting(GatewayError, cause="setting"):
    remedy = "Set base_url, such as https://HOST/v1, and model_name in the config's api section."


class PlainHttp(GatewayError, cause="plain-http"):
    remedy = "Use https, or set allow_http = true in the api section if you trust the whole network."


class NoKey(GatewayError, cause="no-key"):
    remedy = "Export that variable or put NAME=key in that .env; key_name in the config's env section sets the name."


class MalformedKey(GatewayError, cause="malformed-key"):
    remedy = "Copy the key again, alone and on one line."


class Unauthorized(GatewayError, cause="unauthorized"):
    remedy = "Check that the key is whole, still valid and issued by this gateway; an exported variable beats .env."


class OAuth(GatewayError, cause="oauth"):
    remedy = "An OAuth sign-in token is not an API key: create a key in the gateway's console and use that."


class Forbidden(GatewayError, cause="forbidden"):
    remedy = "Check that the key may use this model, and from this network."


class Quota(GatewayError, cause="quota"):
    remedy = "The quota or balance is spent: add credit, or raise the key's limit."


class NotFound(GatewayError, cause="not-found"):
    remedy = "Check the path in base_url, and then the model's name."


class UnknownModel(GatewayError, cause="unknown-model"):
    remedy = "Copy the model's exact name from the gateway's list into the config."


class NoChannel(UnknownModel, cause="unknown-model"):
    remedy = "Copy the model's exact name from the gateway's list. If it is right, ask whether this key's group has it."


class Rejected(GatewayError, cause="rejected"):
    remedy = "Change what the reply objects to, or choose a model that supports this request."


class MaxTokensRejected(Rejected, cause="rejected"):
    remedy = "Put max_completion_tokens = 4000 in the api section, in place of max_tokens; it counts the reasoning too."


class RateLimit(GatewayError, cause="rate-limit"):
    remedy = "Too many requests: wait, and try again."


class ServerError(GatewayError, cause="server-error"):
    remedy = "The fault is on the far side: try again later, or try another model."


class Redirect(GatewayError, cause="redirect"):
    remedy = "Redirects are not followed: if you trust the new address, put it in base_url."


class Timeout(GatewayError, cause="timeout"):
    remedy = "Check the network, or raise timeout in the api section."


class Unreachable(GatewayError, cause="unreachable"):
    remedy = "Check the host and port in base_url, and that the server is running."


class Tls(GatewayError, cause="tls"):
    remedy = "Check that the server speaks https; for a private certificate authority, set SSL_CERT_FILE."


class ProxyFailed(GatewayError, cause="proxy"):
    remedy = "Start the proxy or mend its address and password; to go without it, unset it or add the host to NO_PROXY."


class LocalProxy(GatewayError, cause="local-proxy"):
    remedy = "A proxy tool wrote this reply: mend or quit it, and check base_url, HTTP_PROXY and HTTPS_PROXY."


class Socks(GatewayError, cause="socks"):
    remedy = "Set HTTPS_PROXY to the tool's http:// port, or write socks5:// and `pip install socksio`, or unset it."


class NotJson(GatewayError, cause="not-json"):
    remedy = "Check that base_url is the API's address, not the web site's, and that no sign-in page is in the way."


class ErrorInReply(GatewayError, cause="error-in-reply"):
    remedy = "Act on the quoted error; a wrong model name is a common reason."


class NoChoices(GatewayError, cause="no-choices"):
    remedy = "Check that the model is a chat model and that base_url leads to an OpenAI-compatible API."


class EmptyAnswer(GatewayError, cause="empty-answer"):
    remedy = "If the reason is length, raise max_tokens or max_completion_tokens in the api section; or change model."


class Declined(EmptyAnswer, cause="empty-answer"):
    remedy = "The settings work, and the model declined: reword the question, or try another model."


class NoLogprobs(GatewayError, cause="no-logprobs"):
    remedy = "Choose a model that supports logprobs and top_logprobs."


class NotSoftmax(GatewayError, cause="not-softmax"):
    remedy = "Do not read these numbers as log-probabilities; try another model."


class BadEmbeddings(GatewayError, cause="bad-embeddings"):
    remedy = "Set embedding_model in the api section to a model that makes embeddings."
