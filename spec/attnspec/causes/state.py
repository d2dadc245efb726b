"""Causes in a model's parameters, gradients, state and two modes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import isnan
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.paper.tolerance import ROUNDING
from attnspec.parts.model import GRADIENT_TOLERANCE, OTHER_SEED, SAME_SEED, Model, Weight
from attnspec.parts.replaceable import witness
from attnspec.parts.watched import Sentence
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

parameters_unregistered = Cause(
    "parameters-unregistered",
    "fault",
    summary="Weights are kept in a plain list, or built inside forward, so they are never trained or saved.",
    help="build modules in __init__, and keep lists of them in nn.ModuleList.",
    wrong="self.layers = [EncoderLayer(d_model) for _ in range(N)]",
    right="self.layers = nn.ModuleList(EncoderLayer(d_model) for _ in range(N))",
    defect=True,
)


@parameters_unregistered.recogniser("gradients.registered")
def _has_unregistered_weights(model: Model) -> Iterator[Sign]:
    missed = [weight for weight in model.weights() if not weight.is_registered]
    for place in dict.fromkeys(weight.place for weight in missed):
        weights = [weight for weight in missed if weight.place == place]
        kept = f"keeps `{weights[0].kept_in}` where torch does not register it"
        how = kept if weights[0].kept_in else "makes new weights in every forward pass"
        yield Sign(place, f"{how}, so no optimiser or checkpoint gets them.", experiment=partial(_if_trained, weights))


def _if_trained(weights: list[Weight]) -> Witness | None:
    """The experiment that changes the weights. If that moves nothing, training loses nothing by missing them."""
    moves = (weight.moves_output() for weight in weights)
    moved = next((move for move in moves if move > ROUNDING or isnan(move)), 0.0)
    count = sum(weight.count for weight in weights)
    return witness(f"a small change to some of the {count:,} weights that `parameters()` leaves out", moved)


@parameters_unregistered.mend
def _register_them(code: Code) -> Iterator[Edit]:
    if not isinstance(code.node, ast.Assign):
        return
    value = code.at(code.node.value)
    kinds = ["ModuleList", "ParameterList"]
    if isinstance(value.node, ast.Dict | ast.DictComp):
        kinds = ["ModuleDict", "ParameterDict"]
    elif not isinstance(value.node, ast.List | ast.ListComp):
        kinds = ["Parameter"]
    contents = "" if str(value) in ("[]", "{}") else value
    yield from (value.becomes(f"{code.spelt(f'torch.nn.{kind}')}({contents})") for kind in kinds)


@parameters_unregistered.mend
def _build_it_once(code: Code) -> Iterator[Edit]:
    """Move the module to `__init__`, if its sizes are known there. From then on it follows the model's device."""
    attributes = list(code.attributes.values())
    if not (code.is_call() and attributes) or any(str(part) in code.variables for part in code.parts()):
        return
    moved = code.parent.parent if code.parent.name in ("to", "cuda") else code
    name = "self." + code.fresh(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", code.name).lower())
    in_init = next(each for each in attributes[-1].ancestors() if isinstance(each.parent.node, ast.FunctionDef))
    if moved.is_called:
        yield moved.becomes(name) + in_init.block[-1].with_line_after(f"{name} = {code}")


parameters_unused = Cause(
    "parameters-unused",
    "fault",
    summary="Some parameters get no gradient, and no other cause explains it.",
    help="use these parameters in forward, or remove them.",
    wrong="self.norm = nn.LayerNorm(d_model)\n...\nreturn x\n",
    right="self.norm = nn.LayerNorm(d_model)\n...\nreturn self.norm(x)\n",
)


# Each of these faults leaves some module out of the forward pass, and says better why.
_SKIP_A_MODULE = (
    *("qkv-mixed-up", "projection-missing", "output-projection-missing", "attention-shared", "cross-attention-wiring"),
    *("norm-missing", "norm-shared", "layers-shared", "layers-not-chained", "pe-not-added", "residual-wrong-input"),
)


@parameters_unused.recogniser("gradients.used", alongside=True)
def _has_unused_members(model: Model) -> Iterator[Sign]:
    for member in model.members():
        wordings = {
            "skipped": f"never runs `{member.name}`",
            "discarded": f"computes `{member.name}` and does not use the result",
            "unread": f"never uses `{member.name}`",
        }
        if member.fate in wordings:
            says = f"{wordings[member.fate]}, so those {member.count:,} parameters get no gradient."
            yield Sign(member.place, says, unless=_SKIP_A_MODULE)


@parameters_unused.mend
def _keep_what_it_computes(code: Code) -> Iterator[Edit]:
    """Keep a result that a statement drops. In any other case, there is no telling what the weights were for."""
    if isinstance(code.statement.node, ast.Expr) and code.parent != code.statement:
        yield from islice(code.results_kept(), 1)


prototype_kept = Cause(
    "prototype-kept",
    "hazard",
    summary="A module that is only copied stays registered: it swells checkpoints, and DistributedDataParallel raises.",
    help="keep the original in a local variable, not in an attribute.",
    wrong="self.layer = EncoderLayer(d_model, h)\nself.layers = clones(self.layer, N)\n",
    right="layer = EncoderLayer(d_model, h)\nself.layers = clones(layer, N)\n",
)


@prototype_kept.recogniser("gradients.used")
def _runs_only_copies(model: Model) -> Iterator[Sign]:
    for member in model.members():
        if member.fate == "copied":
            says = f"runs only copies of `{member.name}`, and keeps the original, so those parameters get no gradient."
            yield Sign(member.place, says, unless=_SKIP_A_MODULE)


gradient_cut = Cause(
    "gradient-cut",
    "fault",
    summary="detach or .data cuts the gradient's path.",
    help="keep the tensor in the graph: remove the detach, .data or no_grad.",
    wrong="out = weights.detach() @ v",
    right="out = weights @ v",
)


@gradient_cut.recogniser("gradients.whole")
def _leaves_the_graph(model: Model) -> Iterator[Sign]:
    for place, error in model.gradient_errors().items():
        if error > GRADIENT_TOLERANCE:
            yield Sign(place, f"leaves the autograd graph here; the gradient is off by {error:.0%}.")


@gradient_cut.mend
def _stay_in_the_graph(code: Code) -> Iterator[Edit]:
    """A tensor that is stored, or is also used as it is, was cut off on purpose."""
    if code.name in ("detach", "data") and code.parent != code.statement:
        tensor = code.arguments[0] if code.is_call() else code.inner
        if [str(part) for part in code.statement.parts()].count(str(tensor)) == 1:
            yield code.becomes(tensor)


dropout_in_eval = Cause(
    "dropout-in-eval",
    "fault",
    summary="Dropout stays on in evaluation, even if its default rate is 0.",
    help="make dropout follow self.training, as nn.Dropout does.",
    wrong="x = F.dropout(x, self.p)",
    right="x = F.dropout(x, self.p, training=self.training)",
    defect=True,
)


@dropout_in_eval.recogniser("dropout.evaluation")
def _is_random_in_evaluation(model: Model) -> Iterator[Sign]:
    for place, rate in model.dropout_in_evaluation.items():
        if rate:
            yield Sign(place, f"still drops out in evaluation mode, here at rate {rate:g}.")
    if model.is_random:  # new weights in each call would also make it so
        yield Sign(model.random_at(), "gives random outputs in evaluation mode.", unless=("parameters-unregistered",))


@dropout_in_eval.recogniser("decoding.dropout")
def _drops_in_evaluation_mode(sentence: Sentence) -> Sign | None:
    place, rate = sentence.dropouts[0]
    return None if sentence.is_training_mode else Sign(place, f"drops at a rate of {rate:g} in evaluation mode.")


def _only_in_training(rate: Code) -> Edit:
    return rate.becomes(f"{rate} if self.training else 0.0")


@dropout_in_eval.mend
def _follow_the_mode(code: Code) -> Iterator[Edit]:
    """A call that already passes `training` is left alone, since its author chose that value."""
    if not code.has_self:
        return
    if code.is_call("dropout") and not code.argument(2, "training", "train"):
        yield code.with_argument(None, "training", "self.training")
    elif code.is_call("scaled_dot_product_attention") and (rate := code.argument(4, "dropout_p")):
        yield _only_in_training(rate)
    elif code.callee.is_call("Dropout") and code.callee != code and (rate := code.callee.argument(0, "p")):
        yield code.becomes(f"{code.spelt('torch.nn.functional.dropout')}({code.arguments[0]}, {rate}, self.training)")


dropout_stuck_off = Cause(
    "dropout-stuck-off",
    "fault",
    summary="One evaluation turns dropout off for good.",
    help="choose the rate on each call, and leave the stored one alone.",
    wrong="if not self.training:\n    self.p = 0.0\n",
    right="p = self.p if self.training else 0.0",
)


@dropout_stuck_off.recogniser("dropout.training")
def _does_not_drop_in_training(model: Model) -> Iterator[Sign]:
    for place, rate in model.dropout_in_training.items():
        if not rate:
            yield Sign(place, "does not drop out in training mode at all.")
        elif not model.dropout_in_later_training().get(place):
            says = "does not drop out in training mode after one call in evaluation mode."
            yield Sign(model.state_changed_at() or place, says)


@dropout_stuck_off.mend
def _leave_the_stored_rate_alone(code: Code) -> Iterator[Edit]:
    if isinstance(code.node, ast.Assign):
        is_alone_in_a_branch = isinstance(code.parent.node, ast.If) and len(code.block) == 1
        reads = [read for read in code.uses_of(str(code.inner)) if code.precedes(read) and not read.is_called]
        rates = (read for read in reads if read in code.in_function())
        yield (code.parent if is_alone_in_a_branch else code).removed() + code.together(map(_only_in_training, rates))


state_mutated = Cause(
    "state-mutated",
    "fault",
    summary="A call changes its input or a buffer, and so changes later calls.",
    help="compute a new tensor instead of writing in place.",
    wrong="x += self.pe[:L]",
    right="x = x + self.pe[:L]",
    published="Transformer-XL's memory",
)


@state_mutated.recogniser("model.stateless")
def _leaves_a_change_behind(model: Model) -> Iterator[Sign]:
    for name, place in model.input_writes().items():
        yield Sign(place, f"changes its input `{name}` in place.", is_never_meant=True)
    if not model.repeats(OTHER_SEED) and not model.repeats(SAME_SEED):
        place = model.state_changed_at() or model.output_at()
        yield Sign(
            place,
            "gives another output when it is called again on the same input.",
            experiment=lambda: witness("a second call", model.later_call_moves()),
            meant=partial(_why_remembered, model),
            is_never_meant=not model.keeps_activations(),
        )


def _why_remembered(model: Model) -> str | None:
    method = model.resets_state()
    return f"it remembers earlier calls until `{method}` resets that" if method else None


@state_mutated.mend
def _make_a_new_tensor(code: Code) -> Iterator[Edit]:
    if isinstance(code.node, ast.AugAssign):
        yield code.spelt_out()
    elif code.is_call() and code.name.endswith("_") and not isinstance(code.parent.node, ast.Expr):
        yield code.renamed(code.name.removesuffix("_"))
