"""`attnspec gateway`: ask the tutorials' question for real, and say which setting is wrong."""

import argparse
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnref.client import Client

QUESTION = "A Transformer has d_model=512 and 8 attention heads. What is d_k? Answer in one sentence."
TEXTS = ("query", "key", "value")
TOP = 5
POSITIONS = 8  # shown; all are checked
LONGEST = 1000  # characters shown of an answer, or of one position's tokens
USUAL_CONFIG = Path("config.toml")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"TOML or JSON (default: {USUAL_CONFIG})")
    parser.add_argument("--base-url", metavar="URL", help="instead of the config's")
    parser.add_argument("--model", metavar="NAME", help="instead of the config's")
    parser.add_argument("--embedding-model", metavar="NAME", help="instead of the config's (default: the model)")
    parser.add_argument("--logprobs", action="store_true", help="show the top tokens, and check their probabilities")
    parser.add_argument("--embeddings", action="store_true", help="embed three words, and show the shape")


def run(arguments: argparse.Namespace) -> int:
    """0 if the gateway answered, 1 if the call failed, 2 if the settings stopped it from being made."""
    from attnref.config import ConfigError
    from attnref.failures import GatewayError

    client = None
    try:
        client = _client(arguments)
        _ask(client, arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
    except GatewayError as error:
        print(f"{error.cause}: {error.problem}\nhelp: {error.remedy}", file=sys.stderr)
    else:
        return 0
    return 1 if client else 2


def _client(arguments: argparse.Namespace) -> "Client":
    from attnref.config import Config, load_config
    from attnref.keys import key_in_file

    # A config that was not asked for must not lend its key to another base URL.
    path = arguments.config or (None if arguments.base_url else USUAL_CONFIG)
    config = load_config(path) if path else Config()
    if key_in_file(config):
        print(f"notice: {path} holds a key; move it to .env, and keep that out of version control", file=sys.stderr)
    for name in ("base_url", "model", "embedding_model"):
        setattr(config.api, name, getattr(arguments, name) or getattr(config.api, name))

    from attnref.client import Client  # last, so that a mistake in the config does not wait for openai

    return Client(config, path.parent if path else Path())


def _ask(client: "Client", arguments: argparse.Namespace) -> None:
    _row("host", client.route.url.netloc.decode() + client.route.via)
    _row("key", client.key.source)
    _row("model", client.censor(client.model))
    _row("question", QUESTION)
    answer = client.chat(QUESTION, TOP if arguments.logprobs else 0)
    _row(
        "answer", _start_of(answer.text.strip()) + (f" [cut short by {client.limit_name}]" if answer.cut_short else "")
    )
    counts = {"prompt": answer.prompt_tokens, "completion": answer.completion_tokens}
    _row("tokens", ", ".join(f"{n} {name}" for name, n in counts.items() if n is not None) or "not reported")
    if answer.top:
        _row(
            "logprobs", f"a valid piece of a softmax: the sum is at most 1 at each position ({len(answer.top)} in all)"
        )
    for position, top in enumerate(answer.top[:POSITIONS], 1):
        tokens = "  ".join(f"{token!r} {math.exp(logprob):.3f}" for token, logprob in top)
        _row(f"{position:>8}", f"sum {sum(math.exp(logprob) for _, logprob in top):.3f}  {_start_of(tokens)}")
    if arguments.embeddings:
        rows = client.embed(TEXTS)
        _row("embeddings", f"(inputs, width) = {len(rows), len(rows[0])}, from {client.censor(client.embedding_model)}")


def _start_of(text: str) -> str:
    """A server need not keep to the token limit."""
    if len(text) <= LONGEST:
        return text
    return f"{text[:LONGEST]}… [{len(text) - LONGEST:,} more characters]"


def _row(name: str, text: str) -> None:
    line = f"{name:<12}" + text.replace("\n", "\n" + " " * 12)
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
