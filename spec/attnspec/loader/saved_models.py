"""Tell a saved Hugging Face model from a folder of the user's own code."""

import json
from pathlib import Path

from attnspec.loader.folders import Listing
from attnspec.loader.sources import shown
from attnspec.loader.unparsed import may_hold_parts

CONFIG = "config.json"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.index.json")


def saved_config(place: Path) -> Path | None:
    """The config, if the target is one, or is a folder that came with one.

    A folder with model code is the user's project, unless it also has weights, or its config names that code.
    """
    file = place / CONFIG if place.is_dir() else place
    fields = _fields(file)
    if "model_type" not in fields and "auto_map" not in fields:
        return None
    came_with_it = file is place or "auto_map" in fields or has_weights(place)
    return file if came_with_it or not code_beside(place) else None


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def code_beside(place: Path) -> dict[str, str]:
    """The folder's files that may hold a part, each with the reason why it is not run."""
    why = (
        "it lies beside a saved model, so it may be a stranger's code. "
        f"If you trust it, name the file. To check the library's own model alone, name {shown(place / CONFIG)}."
    )
    paths = Listing.of(place).paths if place.is_dir() else []
    return {shown(path): why for path in paths if may_hold_parts(path)}


def _fields(file: Path) -> dict[str, object]:
    try:
        fields = json.loads(file.read_bytes()) if file.suffix == ".json" and file.is_file() else {}
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}
