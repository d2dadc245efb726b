"""Causes in the loss and the updates of a real run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.general import crash
from attnspec.parts.watched import Labels, Script, Updates

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit


@crash.recogniser("script.runs")
def _raises(script: Script) -> Sign:
    return Sign(script.place, f"{script.error}.")


log_softmax_missing = Cause(
    "log-softmax-missing",
    "fault",
    summary="Raw scores go to a loss that takes log-probabilities. The loss falls without end as all scores grow.",
    help="apply log_softmax first, or use cross_entropy.",
    wrong="loss = F.nll_loss(logits, labels)",
    right="loss = F.nll_loss(logits.log_softmax(-1), labels)",
)


@log_softmax_missing.recogniser("labels.logarithm")
def _scores_raw_logits(labels: Labels) -> Sign | None:
    says = "takes raw scores for log-probabilities: its gradient is the same for any logits, and lowers no wrong class."
    return Sign(labels.place, says) if labels.is_linear else None


@log_softmax_missing.mend
def _take_log_probabilities(code: Code) -> Iterator[Edit]:
    loss = code.callee.definition or code
    if loss.is_call("NLLLoss", "nll_loss"):
        yield loss.renamed("CrossEntropyLoss" if loss.is_call("NLLLoss") else "cross_entropy")
    for picked in (part for part in code.upstream() if part.is_call("gather")):
        logits = picked.arguments[0].definition or picked.arguments[0]
        yield logits.becomes(f"{logits.operand}.log_softmax(-1)")


labels_misaligned = Cause(
    "labels-misaligned",
    "fault",
    summary="Logits and labels are flattened in different orders, so a position is scored on another's label.",
    help="give both the same order of batch and time before flattening, and move an axis with transpose, not view.",
    wrong="loss = F.cross_entropy(logits.reshape(-1, V), labels.T.reshape(-1))",
    right="loss = F.cross_entropy(logits.reshape(-1, V), labels.reshape(-1))",
)


@labels_misaligned.recogniser("labels.rows", "labels.order")
def _is_flattened_otherwise(labels: Labels) -> Sign | None:
    if labels.is_transposed:
        says = f"flattens the labels in another order than the logits: all {labels.scored} fit with the axes swapped."
        return Sign(labels.place, says)
    if labels.mixes_rows_at and labels.mixes_rows_by == "reshape":
        return Sign(
            labels.mixes_rows_at, "moves the axis of the classes by a reshape, which mixes them with positions."
        )
    return None


end_token_unscored = Cause(
    "end-token-unscored",
    "fault",
    summary="The end token is left out of the loss, so the model never learns to stop.",
    help="leave out only the labels that are padding.",
    wrong="loss = F.cross_entropy(logits, labels, ignore_index=end_id)",
    right="loss = F.cross_entropy(logits, labels, ignore_index=pad_id)",
)


@end_token_unscored.recogniser("labels.end")
def _skips_the_end(labels: Labels) -> Sign:
    return Sign(
        labels.place, f"scores none of the {labels.ends} end tokens, of id {labels.end_id}, in the first batch."
    )


gradients_missing = Cause(
    "gradients-missing",
    "fault",
    summary="The optimiser steps when its weights have no gradients, so nothing is learned.",
    help="call zero_grad, backward and step in that order, on an optimiser that was given this model's parameters.",
    wrong="loss.backward(); optimizer.zero_grad(); optimizer.step()",
    right="optimizer.zero_grad(); loss.backward(); optimizer.step()",
)


@gradients_missing.recogniser("update.gradients")
def _steps_on_nothing(updates: Updates) -> Sign:
    says = f"steps an optimiser none of whose weights has a gradient, {updates.count} times in {updates.count}."
    return Sign(updates.place, says, unless=("parameters-not-optimised",))


def _call_what_is_only_named(code: Code, method: str) -> Iterator[Edit]:
    """Add the missing parentheses to a statement such as `loss.backward`."""
    named = (part for part in code.in_file() if part.name == method and isinstance(part.node, ast.Attribute))
    return (part.followed_by("()") for part in named if isinstance(part.parent.node, ast.Expr))


@gradients_missing.mend
def _step_on_the_gradients(code: Code) -> Iterator[Edit]:
    yield from _call_what_is_only_named(code, "backward")
    clearings = [part for statement in code.block for part in statement.parts() if part.is_call("zero_grad")]
    for late in [clearing for clearing in clearings if clearing.precedes(code)][-1:]:
        yield late.removed() if len(clearings) > 1 else late.moved_after(code)


gradients_not_cleared = Cause(
    "gradients-not-cleared",
    "fault",
    summary="Gradients are never cleared, so each update uses the sum of all earlier ones.",
    help="call optimizer.zero_grad() after each step, or before the next backward.",
    wrong="loss.backward(); optimizer.step()",
    right="optimizer.zero_grad(); loss.backward(); optimizer.step()",
)


@gradients_not_cleared.recogniser("update.cleared")
def _adds_to_old_gradients(updates: Updates) -> Sign:
    says = f"adds to the gradients that the last update has used, after each of {len(updates.cleared)} updates."
    return Sign(updates.backward_at, says)


@gradients_not_cleared.mend
def _clear_them(code: Code) -> Iterator[Edit]:
    """Clear just before `backward` if the step is beside it.

    Otherwise clear after the step, since gradients may be summed over several batches on purpose.
    """
    yield from _call_what_is_only_named(code, "zero_grad")
    for step in (part for part in code.in_function() if part.is_call("step") and code.precedes(part)):
        line = f"{step.arguments[-1]}.zero_grad()"  # the optimiser, in `optimizer.step()` or `scaler.step(optimizer)`
        yield code.with_line_before(line) if step.statement in code.block else step.with_line_after(line)
    for loop in (each.parts() for each in code.block if isinstance(each.node, ast.For)):  # an update by hand
        weights = (part for part in loop if part.is_call("parameters") and code.precedes(part))
        yield from (code.with_line_before(f"{each.callee.inner}.zero_grad()") for each in weights)


gradients_discarded = Cause(
    "gradients-discarded",
    "fault",
    summary="Gradients are cleared between the batches of one update, so only the last batch counts.",
    help="call zero_grad once for each step, outside the loop over the batches that are accumulated.",
    wrong="for batch in batches:\n    optimizer.zero_grad()\n    loss_of(batch).backward()\noptimizer.step()\n",
    right="optimizer.zero_grad()\nfor batch in batches:\n    loss_of(batch).backward()\noptimizer.step()\n",
)


@gradients_discarded.recogniser("update.every-batch")
def _clears_while_it_accumulates(updates: Updates) -> Sign:
    says = f"clears a batch's gradients before any step has used them, in each of {updates.count} updates."
    return Sign(updates.backward_at, says)


parameters_not_optimised = Cause(
    "parameters-not-optimised",
    "fault",
    summary="Some weights get gradients and are in no optimiser, so they stay as they began.",
    help="build the optimiser from model.parameters() once the model is whole, or freeze those weights.",
    wrong="optimizer = Adam(model.parameters()); model.head = nn.Linear(d_model, V)",
    right="model.head = nn.Linear(d_model, V); optimizer = Adam(model.parameters())",
)


@parameters_not_optimised.recogniser("update.every-weight")
def _leaves_weights_out(updates: Updates) -> Sign:
    names = ", ".join(updates.left_out[:3]) + (", ..." if len(updates.left_out) > 3 else "")
    says = f"has an optimiser that lacks {len(updates.left_out)} of the weights that get gradients: {names}"
    return Sign(updates.optimizer_at, f"{says}. They did not change in {updates.count} updates.")


trains_in_eval_mode = Cause(
    "trains-in-eval-mode",
    "fault",
    summary="The model is trained in evaluation mode, so its dropout does nothing.",
    help="call model.train() at the start of every epoch, and after each validation.",
    wrong="for epoch in epochs: fit(model); model.eval(); validate(model)",
    right="for epoch in epochs: model.train(); fit(model); model.eval(); validate(model)",
)


@trains_in_eval_mode.recogniser("update.mode")
def _trains_without_dropout(updates: Updates) -> Sign:
    says = "trains on a call of the model in evaluation mode: none of its dropouts was at work."
    return Sign(updates.evaluating_at or updates.place, says)


def models_at(code: Code) -> list[str]:
    """The names that may be the model: what is called here, and then whatever the script calls `eval` or `train` on."""
    switched = [str(part.arguments[0]) for part in code.in_file() if part.is_call("eval", "train")]
    called = re.match(r"(self\.)?\w+", str(code.callee)) if code.is_call() else None
    functions = {part.node.name for part in code.in_file() if isinstance(part.node, ast.FunctionDef)}
    names = dict.fromkeys([called[0], *switched] if called else switched)
    return [name for name in names if "(" not in name and name not in functions]


@trains_in_eval_mode.mend
def _train_before_the_loop(code: Code) -> Iterator[Edit]:
    """Call `train` before the loop, or at its top if the loop itself validates."""
    for backward in (part for part in code.in_file() if part.is_call("backward")):
        if loop := backward.inside(ast.For, ast.While):
            top = next(each for each in (backward, *backward.ancestors()) if each.parent == loop).block[0]
            for place in (top,) if any(part.is_call("eval") for part in loop.parts()) else (loop, top):
                yield from (place.with_line_before(f"{model}.train()") for model in models_at(code)[:2])


schedule_not_stepped = Cause(
    "schedule-not-stepped",
    "fault",
    summary="The scheduler is never stepped, or a schedule by updates is stepped by epochs, so the rate stays put.",
    help="call scheduler.step() after each optimizer.step().",
    wrong="optimizer.step()",
    right="optimizer.step(); scheduler.step()",
)


@schedule_not_stepped.recogniser("update.schedule")
def _falls_behind(updates: Updates) -> Iterator[Sign]:
    for rate in updates.rates:
        says = f"steps this scheduler {rate.steps} times in {rate.updates} updates, and the rate is {rate.rate:.2g}."
        yield Sign(rate.place, says)
