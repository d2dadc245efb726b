"""Bind what takes sizes and returns a table of positions."""

from collections.abc import Iterator
from dataclasses import replace

from attnspec.account.arguments import argument_lists
from attnspec.bind import names
from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.failures import ADAPTER_HINT
from attnspec.bind.slots import parameters
from attnspec.bind.trials import Bench, Guess


def unbound_table(definition: Definition) -> Unbound:
    reason = "No model that was checked calls it, and no call that was tried gave a table of positions."
    return Unbound(definition.name, f"{reason} Check the model that uses it, or {ADAPTER_HINT}")


def bind_table(definition: Definition, guess: Guess, bench: Bench) -> Binding | None:
    """Its binding adds the table to x, so that it is checked as any positional encoding is."""
    for arguments in _table_arguments(definition):
        call = f"torch.as_tensor(module({arguments}))"
        run = bench.attempt(replace(guess, body=(f"return {call}, x",))).run
        table = next((node.value for node in run.results if not node.roots), None) if run else None
        if table is None or not table.is_floating_point() or table.dim() < 2 or table.size(-1) != guess.sizes.d_model:
            continue
        if table.dim() == 3 and len(table) == guess.sizes.L:
            call += ".transpose(0, 1)"
        added = replace(guess, body=(f"return x + {call}[..., : x.size(1), :].to(x.dtype)",))
        if not bench.attempt(added).error and table.std() > 0:
            return Binding(added, remarks=["it returns the table"])
    return None


def _table_arguments(definition: Definition) -> Iterator[str]:
    """Sizes; or, for a module, x or token ids too."""
    length, width = ["x.size(1)", "torch.arange(x.size(1))"], ["x.size(2)"]
    function = definition.value.forward if definition.is_module else definition.value
    has_length = any(names.meaning(parameter.name) == "max_len" for parameter in parameters(function))
    options = {
        "device": ['"cpu"'],
        "max_len": length,
        "N": ["10000", *length] if has_length else length,  # beside a length, `n` is the base
        "d_model": width,
        "hidden": width,
        "base": ["10000"],
    }
    inputs = ["x", "torch.ones(x.shape[:2], dtype=torch.long)", "x.transpose(0, 1)"] if definition.is_module else []
    return argument_lists(function, options, [*inputs, *length, *width])
