"""What takes the place of some of torch's functions while the user's code is built and called."""

import sys
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from attnspec.trace.flex import MODULE as FLEX

_TYPES = ("Bool", "Byte", "Int", "Long", "Float", "Double")
_load, _load_state_dict = torch.load, nn.Module.load_state_dict


class _NoWeights(dict[str, Any]):
    """What a checkpoint holds when its path was left at None. The weights are overwritten in any case."""

    def __missing__(self, key: str) -> "_NoWeights":
        return self


def _load_if_named(f: Any, *args: Any, **kwargs: Any) -> Any:
    return _NoWeights() if f is None else _load(f, *args, **kwargs)


def _load_if_any(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    return None if isinstance(state_dict, _NoWeights) else _load_state_dict(module, state_dict, *args, **kwargs)


def _enter_without_gradients(mode: Any) -> None:
    """In place of inference mode, whose tensors do not count the writes to them."""
    mode.had_gradients = torch.is_grad_enabled()
    torch.set_grad_enabled(mode.had_gradients and not mode.mode)


def _uncompiled(model: Any = None, **_: object) -> Any:
    return _uncompiled if model is None else model


# Code imports torch's two functions by name, so these take the place of their bodies, and run with torch's globals.


def _to_attention(*args: Any, **kwargs: Any) -> Any:
    from attnspec.trace.flex import attention

    return attention(*args, **kwargs)


def _to_block_mask(*args: Any, **kwargs: Any) -> Any:
    from attnspec.trace.flex import block_mask

    return block_mask(*args, **kwargs)


# Each is a holder, a name in it, and the stand-in. They name a GPU, save memory or time, or load weights.
_ALWAYS: list[tuple[Any, str, object]] = [
    *((torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor")) for kind in _TYPES),
    (torch.cuda, "current_device", lambda: 0),
    (CheckpointFunction, "apply", lambda function, _, *arguments: function(*arguments)),
    (torch, "compile", _uncompiled),
    (torch.autocast, "__enter__", lambda self: self),
    (torch.autocast, "__exit__", lambda *_: None),
    (torch.inference_mode, "__enter__", _enter_without_gradients),
    (torch.inference_mode, "__exit__", lambda mode, *_: torch._C._set_grad_enabled(mode.had_gradients)),
    (torch, "load", _load_if_named),
    (nn.Module, "load_state_dict", _load_if_any),
]


def stand_ins() -> list[tuple[Any, str, object]]:
    if not (flex := sys.modules.get(FLEX)):
        return _ALWAYS
    bodies = {flex.flex_attention: _to_attention, flex.create_block_mask: _to_block_mask}
    return [*_ALWAYS, *((real, "__code__", other.__code__) for real, other in bodies.items())]
