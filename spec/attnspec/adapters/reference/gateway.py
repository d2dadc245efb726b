"""The reference's gateway client and config reader."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attnspec

if TYPE_CHECKING:
    from attnref.client import Client


def connect(path: Path) -> "Client":
    from attnref.client import Client
    from attnref.config import load_config

    return Client(load_config(path), path.parent)


def chat(path: Path, prompt: str) -> str:
    return connect(path).chat(prompt).text


def logprobs(path: Path, prompt: str, top: int) -> list[list[tuple[str, float]]]:
    return connect(path).chat(prompt, top).top


def embed(path: Path, texts: list[str]) -> list[list[float]]:
    return connect(path).embed(texts)


def sizes(path: Path) -> dict[str, Any] | None:
    from attnref.config import load_config

    model = load_config(path).model
    return model.model_dump() if model else None


# Offered to `make spec` alone: `attnspec check attnref` is a check of a model, and never imports openai.
if "attnspec.plugin" in sys.modules:
    gateway = attnspec.client(chat, logprobs=logprobs, embed=embed, config=sizes)
