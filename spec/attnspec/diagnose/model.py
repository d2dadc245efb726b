"""Causes in a component as a whole: crashes, sizes, parameters, gradients, dropout and state."""

from collections.abc import Iterator
from dataclasses import replace

from attnspec.diagnose.common import said
from attnspec.paper.cases import Sizes
from attnspec.parts.model import Dependence, Event, Model, Resizable, Run
from attnspec.rules import ANY_FAULT, Diagnosis

# Each of these leaves some module out of the forward pass.
_SKIPPING = (
    *("qkv-mixed-up", "output-projection-missing", "attention-shared", "cross-attention-wiring", "norm-missing"),
    *("norm-shared", "layers-shared", "layers-not-chained", "pe-not-added", "residual-wrong-input"),
    "projection-missing",
)
_MISMATCHING = ("qkv-mixed-up", "cross-attention-mask", "cross-attention-wiring", "heads-split", "heads-merge")
_WRONG_AXIS = ("attention-batch-axis", "pe-batch-axis", "mask-wrong-sample", "norm-axis")


def crash(run: Run) -> Iterator[Diagnosis]:
    if run.crash:
        yield said("crash", run.crash.place, f"raises on valid input: {run.crash.text}")


def training_crash(model: Model) -> Iterator[Diagnosis]:
    if event := model.training_crash:
        yield said("crash", event.place, f"raises in training mode: {event.text}")


def mismatch(run: Run) -> Iterator[Diagnosis]:
    if run.mismatch:
        lead = "first differs here: " * (run.mismatch_cause == "unexplained")
        yield said(run.mismatch_cause, run.mismatch.place, f"{lead}{run.mismatch.text}.")


def views(run: Run) -> Iterator[Diagnosis]:
    for place in run.views:
        text = "calls `view` on a tensor that is not contiguous, and torch raises: view size is not compatible."
        yield said("view-after-transpose", place, text)


def devices(run: Run) -> Iterator[Diagnosis]:
    for place in (run.devices or [])[:1]:
        yield said("device-hard-coded", place, "names a GPU in its code, so it fails on a machine without one.")


def width_failures(resizable: Resizable) -> Iterator[Event | None]:
    return map(resizable.failure, resizable.sizes.unequal_widths())


def widths(resizable: Resizable) -> Iterator[Diagnosis]:
    if failure := next(width_failures(resizable)):
        s = resizable.sizes.unequal_widths()[0]
        text = f"takes d_k and d_v, and fails when they differ ({s.d_k} and {s.d_v}): {failure.text}"
        yield said("dk-dv-confused", failure.place, text)


def other_length(resizable: Resizable) -> Event | None:
    return resizable.failure(resizable.sizes.other_length())


def fixed_length(resizable: Resizable) -> Iterator[Diagnosis]:
    if failure := other_length(resizable):
        yield said("length-hard-coded", failure.place, f"works at one length only: {failure.text}")


def batch(resizable: Resizable) -> Iterator[Diagnosis]:
    if failure := resizable.failure(resizable.sizes.other_batch()):
        yield said("length-hard-coded", failure.place, f"works at one batch size only: {failure.text}")


def _raises(resizable: Resizable, sizes: Sizes, where: str) -> Iterator[Diagnosis]:
    if failure := resizable.failure(sizes):
        yield said("crash", failure.place, f"raises on {where}: {failure.text}", *_MISMATCHING, *_WRONG_AXIS)


def one_sample(resizable: Resizable) -> Iterator[Diagnosis]:
    return _raises(resizable, replace(resizable.sizes, B=1), "a batch of one")


def one_position(resizable: Resizable) -> Iterator[Diagnosis]:
    return _raises(resizable, replace(resizable.sizes, L=1, S=1), "a sequence of one position")


def longest(resizable: Resizable) -> Iterator[Diagnosis]:
    sizes = resizable.longest or resizable.sizes
    return _raises(resizable, sizes, f"{sizes.L} positions, which it says that it takes")


def unequal_lengths(resizable: Resizable) -> Iterator[Diagnosis]:
    s = resizable.sizes
    if failure := resizable.failure(replace(s, S=s.L + 2)):
        text = f"raises when the keys' sequence has another length than the queries': {failure.text}"
        yield said("crash", failure.place, text, *_MISMATCHING)


def odd_width(resizable: Resizable) -> Iterator[Diagnosis]:
    if failure := resizable.failure(replace(resizable.sizes, d_model=resizable.sizes.d_model + 1)):
        yield said("pe-odd-width", failure.place, f"fails when d_model is odd: {failure.text}")


def unregistered(model: Model) -> Iterator[Diagnosis]:
    for event in model.unregistered():
        yield said("parameters-unregistered", event.place, f"{event.text}, so no optimiser or checkpoint gets them.")


def unused(model: Model) -> Iterator[Diagnosis]:
    for event in model.unused():
        cause = "prototype-kept" if event.prototype else "parameters-unused"
        yield said(cause, event.place, f"{event.text}, so those parameters get no gradient.", *_SKIPPING)


def cuts(model: Model) -> Iterator[Diagnosis]:
    for event in model.cuts():
        yield said("gradient-cut", event.place, f"leaves the autograd graph here; the gradient is off by {event.text}.")


def backward(model: Model) -> Iterator[Diagnosis]:
    if event := model.backward_error():
        yield said("crash", event.place, f"cannot be trained: in the backward pass, {event.text}.", "state-mutated")


def mutations(model: Model) -> Iterator[Diagnosis]:
    for event in model.mutations():
        yield said("state-mutated", event.place, f"{event.text}.")


def random_in_eval(model: Model) -> Iterator[Diagnosis]:
    for event in model.random_in_eval():
        if event.text:
            yield said(
                "dropout-in-eval", event.place, f"still drops out in evaluation mode, here at rate {event.text}."
            )
        else:
            text = "gives random outputs in evaluation mode."
            yield said("dropout-in-eval", event.place, text, "parameters-unregistered")


def idle_in_training(model: Model) -> Iterator[Diagnosis]:
    for event in model.idle_in_training():
        yield said("dropout-stuck-off", event.place, f"does not drop out in training mode {event.text}.")


def not_finite(dependence: Dependence) -> Iterator[Diagnosis]:
    if event := dependence.not_finite():
        if event.text:
            yield said("padding-leaks", event.place, "gives NaN at real positions of a padded batch.", *ANY_FAULT)
        else:
            yield said("unexplained", event.place, "first gives NaN here.", *ANY_FAULT)
