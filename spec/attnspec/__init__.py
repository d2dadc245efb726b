"""An executable specification of the Transformer of Attention Is All You Need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnspec.adapter import component as component
    from attnspec.adapter import mask_builder as mask_builder

# Loaded on first use, so that `attnspec --help` imports neither torch nor NumPy.
_HOMES = {
    "check": "attnspec.interactive",
    "compare": "attnspec.interactive",
    "monitor": "attnspec.interactive",
    "suite": "attnspec.user_suite",
    "load": "attnspec.loader",
    "component": "attnspec.adapter",
    "mask_builder": "attnspec.adapter",
    "rotation": "attnspec.observe.rotations",
    "onnx_component": "attnspec.exported.offers",
    "decoder": "attnspec.decoder_offer",
    "Numerals": "attnspec.decoder_offer",
    "afresh": "attnspec.decoder_offer",
    "uncached": "attnspec.decoder_offer",
    "unchecked": "attnspec.adapter",
    "copied": "attnspec.adapter",
    "small": "attnspec.huggingface.models",
    "pretrained": "attnspec.huggingface.models",
    "matrix": "attnspec.adapter",
    "Vocabulary": "attnspec.adapter",
    "Sizes": "attnspec.paper.cases",
    "functions": "attnspec.porting",
    "library": "attnspec.porting.library",
    "training": "attnspec.loops.training",
    "decoding": "attnspec.loops.decoding",
    "client": "attnspec.gateway.client",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnspec' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
