"""All that is known of each cause, in one module for each topic. Importing them does not import torch.

A module named `*_signs` declares no cause, and holds what the recognisers of several causes share. One named `*_code`
does the same for their mends.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from attnspec.causes.cause import Cause


@cache
def causes() -> dict[str, Cause]:
    """Every cause by its name: module by module, and within a module as they are written."""
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    found = (value for module in modules for value in vars(module).values() if isinstance(value, Cause))
    return {cause.name: cause for cause in sorted(found, key=lambda cause: cause.written_at)}
