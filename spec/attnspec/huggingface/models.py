"""A model that is built again small, from its class, from an instance, or from a saved config."""

import inspect
import json
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
from torch import nn

from attnspec.huggingface.configs import SMALL, configs_in, depths, shrunk
from attnspec.loader import LoadError
from attnspec.loader.saved_models import CONFIG
from attnspec.loader.sources import home, shown
from attnspec.paper.cases import Sizes

_depths: dict[object, int] = {}  # by class, config and arguments, since a check builds its model many times


def is_model(value: object) -> bool:
    """Whether it is a model of the library's kind, or the class of one."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and issubclass(class_of(value), base)


def class_of(value: object) -> Any:
    return value if isinstance(value, type) else type(value)


def is_the_librarys(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def generates(model: Any) -> bool:
    """Whether it is a model that continues its own sequence of tokens, so that it must be causal."""
    if not is_model(model) or model.config.is_encoder_decoder:
        return False
    if not model.can_generate() or not getattr(model.config, "is_decoder", True):
        return False
    # A model that prepares its steps itself may fill in a blank at the end, and look both ways.
    usual = import_module("transformers.generation").GenerationMixin.prepare_inputs_for_generation
    says_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return says_causal or type(model).prepare_inputs_for_generation is usual


def small(model: Any, sizes: Sizes = SMALL, /, **fields: Any) -> nn.Module:
    """A new model of the same design, with random weights. `fields` change its config, or go to its constructor.

    `model` is a class of Hugging Face's, an instance of one, or the path of a config.json or its folder.
    """
    with _offline():
        cls, stated = saved(model) if isinstance(model, str | os.PathLike) else (class_of(model), {})
        arguments = {name: fields.pop(name) for name in inspect.signature(cls).parameters if name in fields}
        if isinstance(model, nn.Module):
            config = _changed(model.config, fields)
        else:
            config = cls.config_class.from_dict((stated or _defaults(cls)) | fields)
        _refuse_strays(cls, config, fields)
        _use_plain_torch(config)
        key = (cls, config.to_json_string(use_diff=False), repr(arguments))
        if key not in _depths:
            _depths[key] = _depth(cls, shrunk(config, sizes, None), arguments)
        built: nn.Module = cls(shrunk(config, sizes, _depths[key]), **arguments)
    return built


def pretrained(path: str | os.PathLike[str]) -> nn.Module:
    """The model that is saved in this folder, at its full size and with its weights, in float32."""
    with _offline():
        cls, fields = saved(path)
        config = cls.config_class.from_dict(fields)
        _use_plain_torch(config)
        model: nn.Module = cls.from_pretrained(home() / path, config=config, dtype=torch.float32, weights_only=True)
    return model


def saved(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """The library's class for a saved config, and that config's fields. No code of the folder's is run."""
    file = home() / path
    file = file / CONFIG if file.is_dir() else file
    fields = json.loads(file.read_bytes())
    library, auto = import_module("transformers"), import_module("transformers.models.auto.modeling_auto")
    kind = str(fields.get("model_type"))
    stated = fields.get("architectures") or auto.MODEL_MAPPING_NAMES.get(kind, kind)
    names = list(map(str, stated if isinstance(stated, list | tuple) else [stated]))
    for name in names:
        cls: Any = getattr(library, name, None)
        if is_model(cls) and cls.config_class:
            return cls, fields
    raise LoadError(
        f"{shown(file)} describes `{names[0]}`, which transformers {library.__version__} does not have. Code that "
        "comes with a saved model is not run. If you trust it, name its file and class: `attnspec check FILE:Class`."
    )


def _defaults(cls: Any) -> dict[str, Any]:
    """An encoder with a head that generates has to be told that it is a decoder."""
    config = cls.config_class
    can_be_either = hasattr(config, "is_decoder") and not config.is_encoder_decoder
    return {"is_decoder": True} if can_be_either and cls.can_generate() else {}


def _changed(config: Any, fields: dict[str, Any]) -> Any:
    config = deepcopy(config)
    config.update(fields)
    return config


def _refuse_strays(cls: type, config: Any, fields: dict[str, Any]) -> None:
    """A config keeps any field that it is given, so a misspelt one would leave the default design to be checked."""
    strays = (name for name in fields if name in vars(config) and not hasattr(type(config), name))
    for name in strays:
        homes = {inspect.getsourcefile(each) for each in (*cls.__mro__[:-1], type(config))}
        if not any(name in line for home in homes for line in linecache.getlines(home or "")):
            raise TypeError(f"{type(config).__name__} has no field `{name}`")


def _use_plain_torch(config: Any) -> None:
    """A config may name a kernel for a GPU, or one that would be downloaded."""
    for part in configs_in(config):
        if part._attn_implementation not in ("eager", "sdpa"):
            part._attn_implementation = None
        part._experts_implementation = "eager"
        part.dtype = None


@contextmanager
def _offline() -> Iterator[None]:
    """A config may name another model on the hub, as its backbone."""
    constants = vars(import_module("huggingface_hub.constants"))
    before, constants["HF_HUB_OFFLINE"] = constants["HF_HUB_OFFLINE"], True
    try:
        yield
    finally:
        constants["HF_HUB_OFFLINE"] = before


def _depth(cls: Any, config: Any, arguments: dict[str, Any]) -> int:
    """The fewest layers, two at least, among which every kind of layer occurs."""
    with torch.device("meta"):
        model = cls(config, **arguments)
    stacks: list[list[object]] = []
    for part in configs_in(config):
        for depth in depths(part):
            lists = [value for value in vars(part).values() if isinstance(value, list) and len(value) == depth]
            stacks += [each for each in lists if len(set(map(repr, each))) < depth]  # not a name for each layer
            held = (each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == depth)
            stacks += [list(map(_design, layers)) for layers in held]
    return max([2, *(stack.index(kind) + 1 for stack in stacks for kind in stack)])


def _design(layer: nn.Module) -> list[object]:
    """Its modules' classes, and their switches."""
    return [
        (type(module), {name: value for name, value in vars(module).items() if value is None or type(value) is bool})
        for module in layer.modules()
    ]


def is_as_built(model: nn.Module) -> bool:
    """Whether its class and config say all about it: no module was swapped, patched or hooked afterwards."""
    with _offline(), torch.device("meta"):
        config = _changed(model.config, {})
        _use_plain_torch(config)
        try:
            fresh = dict(class_of(model)(config).named_modules())
        except Exception:  # the user's constructor, which may need more than a config
            return False
    return all(
        name in fresh and type(module) is type(fresh[name]) and _additions(module) == _additions(fresh[name])
        for name, module in model.named_modules()
    )


def _additions(module: nn.Module) -> object:
    """What can be done to one module from outside: a `forward` of its own, hooks, and other numbers and switches."""
    plain = {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)}
    attributes = {name: value for name, value in plain.items() if name != "training" and not name.startswith("_")}
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    own_hooks = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
    return "forward" in vars(module), attributes, own_hooks
