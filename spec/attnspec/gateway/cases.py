"""The table of gateway replies and the tutorials' config files, as the fixtures hold them."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

Case = Mapping[str, Any]  # as in gateway.json; `api` changes keys of its config, and `file` replaces the config


@cache
def table() -> dict[str, Any]:
    return dict(json.loads(files("attnspec_fixtures").joinpath("gateway.json").read_bytes()))


def tutorial_configs() -> dict[str, bytes]:
    folder = files("attnspec_fixtures") / "configs"
    return dict(sorted((file.name, file.read_bytes()) for file in folder.iterdir()))
