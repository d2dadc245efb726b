"""What one call does to the next, and what changes between training and evaluation."""

import ast
from collections.abc import Iterator

import numpy as np
from torch import nn

from attnspec.observe.specimen import Pass, Rehearsal, Specimen, members
from attnspec.parts.model import Event
from attnspec.subject import Place
from attnspec.trace.graph import array
from attnspec.trace.remedies import Dropout
from attnspec.trace.source import methods

_RANDOM = ("rand", "bernoulli", "normal", "uniform")


def changed_inputs(run: Pass) -> Iterator[Event]:
    for name, tensor in run.tensors.items():
        if not np.array_equal(array(tensor), run.inputs[name]):
            memory = tensor.untyped_storage().data_ptr()
            writes = (node for node in run.tape.written if node.tensor.untyped_storage().data_ptr() == memory)
            yield Event(next(writes, run.output).place, f"changes its input `{name}` in place")


def repeats(run: Pass, again: Rehearsal) -> bool:
    if again.error or len(again.results) != len(run.results):
        return False
    pairs = zip(run.results, again.results, strict=True)
    return all(
        a.shape == b.shape and np.allclose(array(a.value), array(b), rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in pairs
        if a is run.output
    )


def random_step(run: Pass) -> Place:
    return next((n for n in run.tape.nodes if n.op.startswith(_RANDOM) and run.output.follows(n)), run.output).place


def lasting_change(run: Pass, module: object, otherwise: Place) -> Place:
    """The line that writes to a buffer or sets an attribute during a call."""
    held = {m.untyped_storage().data_ptr() for _, _, m in members(module) if not isinstance(m, nn.Module)}
    for node in run.tape.written:
        if node.tensor.untyped_storage().data_ptr() in held:
            return node.place
    ran = {(call.code.co_filename, call.code.co_name): call for node in run.tape.nodes for call in node.call.chain()}
    stores = []
    for call in {call.module: call for call in ran.values() if call.module is not None}.values():
        for file, method in methods(call.module) if call.module is not None else ():
            for part in ast.walk(method) if method.name != "__init__" else ():
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    read = any(getattr(n, "attr", "") == part.attr and n is not part for n in ast.walk(method))
                    stores.append((not read, Place(call.name, file, part.lineno)))
    return min(stores, key=lambda store: store[0])[1] if stores else otherwise


def idle_dropouts(specimen: Specimen, run: Pass, first: Rehearsal, later: Rehearsal) -> Iterator[Event]:
    """Dropouts that do nothing in training: from the start, or since the evaluation in between."""

    def working(dropouts: list[Dropout]) -> set[Place]:
        return {dropout.place for dropout in dropouts if dropout.active and dropout.rate}

    if first.error or later.error:
        return
    for place in working(first.mode.dropouts) - working(later.mode.dropouts):
        yield Event(lasting_change(run, specimen.module, place), "after one call in evaluation mode")
    for place in {dropout.place for dropout in first.mode.dropouts if dropout.rate} - working(first.mode.dropouts):
        yield Event(place, "at all")
