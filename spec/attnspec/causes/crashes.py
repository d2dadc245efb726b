"""Causes of a run that raises, now or at another size."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.causes.functions import wrong_cases
from attnspec.causes.general import crash, unexplained
from attnspec.causes.module_code import unused_attributes
from attnspec.causes.size_code import head_counts
from attnspec.parts.model import Failure, Model, Resizable, Run
from attnspec.result import Witness

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit
    from attnspec.porting.function import Function


def _failure_sign(failure: Failure | None, says: str, unless: tuple[str, ...] = ()) -> Sign | None:
    if not failure:
        return None
    witness = Witness(failure.witness) if failure.witness else None
    return Sign(failure.place, f"{says}: {failure.text}", unless=unless, experiment=lambda: witness)


view_after_transpose = Cause(
    "view-after-transpose",
    "fault",
    summary="view is called on a tensor that is not contiguous, and raises.",
    help="use reshape, or call contiguous() before view.",
    wrong="out = heads.transpose(1, 2).view(B, L, h * d_v)",
    right="out = heads.transpose(1, 2).reshape(B, L, h * d_v)",
    defect=True,
)


@view_after_transpose.recogniser("model.view")
def _views_what_is_not_contiguous(run: Run) -> Iterator[Sign]:
    says = "calls `view` on a tensor that is not contiguous, and torch raises: view size is not compatible."
    return (Sign(place, says) for place, is_allowed in run.views.items() if not is_allowed)


@view_after_transpose.mend
def _reshape_instead(code: Code) -> Iterator[Edit]:
    if code.is_call("view", "view_as"):
        yield code.renamed(code.name.replace("view", "reshape"))


return_missing = Cause(
    "return-missing",
    "fault",
    summary="A module's `forward` computes its result and does not return it.",
    help="end `forward` with a `return` of its result.",
    wrong="x = self.norm(x + self.ffn(x))",
    right="return self.norm(x + self.ffn(x))",
    defect=True,
)


@return_missing.recogniser("model.runs")
def _returns_nothing(run: Run) -> Sign | None:
    if run.returns_nothing_at:
        return Sign(run.returns_nothing_at, "ends its `forward` here, and returns nothing.")
    return None


@return_missing.mend
def _return_the_last_result(code: Code) -> Iterator[Edit]:
    match code.statement.node:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            yield code.with_line_after(f"return {name}")
        case ast.Expr():
            yield code.statement.becomes(f"return {code.statement}")


dk_dv_confused = Cause(
    "dk-dv-confused",
    "fault",
    summary="The attention takes both d_k and d_v, and fails when they differ.",
    help="size Q and K by d_k, and V and the concatenation by d_v.",
    wrong="v = self.w_v(x).view(B, L, h, d_k)",
    right="v = self.w_v(x).view(B, L, h, d_v)",
    defect=True,
)


@dk_dv_confused.recogniser("heads.widths")
def _fails_at_unequal_widths(resizable: Resizable) -> Sign | None:
    s = resizable.sizes.unequal_widths()[0]
    return _failure_sign(resizable.failure(s), f"takes d_k and d_v, and fails when they differ ({s.d_k} and {s.d_v})")


@dk_dv_confused.recogniser("function.attention")
def _is_wrong_only_with_wide_values(function: Function) -> Sign | None:
    wrong = {case.id: comparison for case, comparison in wrong_cases(function).items()}
    if list(wrong) != ["attention/wide-values"]:
        return None
    return Sign(function.place, f"is right only while d_v is d_k: {wrong['attention/wide-values'].difference}.")


_D_V_FOR_D_K = {"d_k": "d_v", "dk": "dv", "dim_k": "dim_v", "key_dim": "value_dim", "k_dim": "v_dim"}


@dk_dv_confused.mend
def _size_each_by_its_own_width(code: Code) -> Iterator[Edit]:
    """The name that a statement sets tells whether it is about V and W^O, or about Q and K."""
    d_k_for_d_v = {d_v: d_k for d_k, d_v in _D_V_FOR_D_K.items()}
    for width in (part for part in code.in_class() if part.is_variable and part.parent != part.statement):
        words = set(width.target.lower().split("_"))
        others = d_k_for_d_v if words & {"q", "k", "query", "key", "queries", "keys"} else {}
        others = _D_V_FOR_D_K if words & {"v", "value", "values", "o", "out"} else others
        if width.name in others:
            yield width.renamed(others[width.name])


length_hard_coded = Cause(
    "length-hard-coded",
    "hazard",
    summary="The code works at one sequence length only.",
    help="read the length from the input.",
    wrong="x = x + self.pe",
    right="x = x + self.pe[: x.size(1)]",
)


@length_hard_coded.recogniser("model.any-length")
def _fails_at_another_length(resizable: Resizable) -> Sign | None:
    return _failure_sign(resizable.failure(resizable.sizes.other_length()), "works at one length only")


@length_hard_coded.recogniser("model.any-batch")
def _fails_at_another_batch_size(resizable: Resizable) -> Sign | None:
    return _failure_sign(resizable.failure(resizable.sizes.other_batch()), "works at one batch size only")


device_hard_coded = Cause(
    "device-hard-coded",
    "hazard",
    summary="A tensor is made on a fixed device, whatever the input's is.",
    help="make the tensor on the input's device.",
    wrong="mask = torch.ones(L, L).tril().cuda()",
    right="mask = torch.ones(L, L, device=x.device).tril()",
)


@device_hard_coded.recogniser("model.device")
def _names_a_gpu(run: Run) -> Sign | None:
    return Sign(run.gpus[0], "names a GPU in its code, so it fails on a machine without one.") if run.gpus else None


@crash.recogniser("model.runs")
def _raises(run: Run) -> Sign | None:
    if not (failure := run.crash):
        return None
    text = f"{failure.text.rstrip('.')}. What runs after it was out of reach, so check again once this is mended."
    if call := run.miscall:
        text = f"it passes {call.argument} as `{call.parameter}`. At {failure.place.cited}, {text}"
    return _failure_sign(
        replace(failure, place=call.place if call else failure.place, text=text), "raises on valid input"
    )


@crash.recogniser("model.trains")
def _raises_in_training(model: Model) -> Sign | None:
    return _failure_sign(model.training_crash, "raises in training mode")


@crash.recogniser("gradients.backward")
def _raises_in_the_backward_pass(model: Model) -> Sign | None:
    return _failure_sign(model.overwrite_before_backward(), "cannot be trained", unless=("state-mutated",))


# These faults give wrong numbers at the usual sizes, and may raise at others. The crash then adds nothing.
_MIX_UP_SEQUENCES = ("qkv-mixed-up", "cross-attention-mask", "cross-attention-wiring", "heads-split", "heads-merge")
_MIX_UP_AXES = (*_MIX_UP_SEQUENCES, "attention-batch-axis", "pe-batch-axis", "mask-wrong-sample", "norm-axis")


@crash.recogniser("model.one-sample")
def _raises_on_one_sample(resizable: Resizable) -> Sign | None:
    return _failure_sign(resizable.failure(resizable.at(B=1)), "raises on a batch of one", _MIX_UP_AXES)


@crash.recogniser("model.one-position")
def _raises_on_one_position(resizable: Resizable) -> Sign | None:
    return _failure_sign(
        resizable.failure(resizable.at(L=1, S=1)), "raises on a sequence of one position", _MIX_UP_AXES
    )


@crash.recogniser("model.longest")
def _raises_at_the_longest_length(resizable: Resizable) -> Sign | None:
    s = resizable.longest or resizable.sizes
    return _failure_sign(resizable.failure(s), f"raises on {s.L} positions, which it says that it takes", _MIX_UP_AXES)


@crash.recogniser("heads.lengths")
def _raises_on_unequal_lengths(resizable: Resizable) -> Sign | None:
    says = "raises when the keys' sequence has another length than the queries'"
    return _failure_sign(resizable.failure(resizable.unequal_lengths), says, _MIX_UP_SEQUENCES)


@unexplained.recogniser("model.products")
def _has_operands_that_do_not_fit(run: Run) -> Sign | None:
    return Sign(run.misfit.place, f"first differs here: {run.misfit.text}.") if run.misfit else None


@crash.mend
def _correct_a_misspelt_attribute(code: Code) -> Iterator[Edit]:
    """Replace an attribute that is never set by one with the same letters, or by a similar one that is unused."""
    known = {part.name for part in code.in_class() if part.is_set}
    known |= {part.node.name for part in code.in_class() if isinstance(part.node, ast.FunctionDef)}
    for read in (part for part in code.parts() if part.is_variable and str(part).startswith("self.")):
        if read.name not in known:
            yield from (read.becomes(name) for name in code.attributes if sorted(name) == sorted(str(read)))
            spares = [name.removeprefix("self.") for name in unused_attributes(code)]
            yield from (read.renamed(name) for name in get_close_matches(read.name, spares, n=1))


@crash.mend
def _call_super_init(code: Code) -> Iterator[Edit]:
    function = code.inside(ast.FunctionDef)
    if function and isinstance(function.node, ast.FunctionDef) and function.node.name == "__init__":
        calls = [part for part in function.parts() if part.is_call("__init__")]
        yield from (call.arguments[0].followed_by("()") for call in calls if str(call.callee) == "super.__init__")
        if not calls:
            yield function.first_statement.with_line_before("super().__init__()")


@crash.mend
def _make_the_shapes_fit(code: Code) -> Iterator[Edit]:
    """Mend a head's width that is no whole number, and keys that are not transposed."""
    if code.is_call("view", "reshape"):
        quotients = (part for part in code.upstream() if part.is_operation(ast.Div))
        yield from (each.with_operator("/", "//") for each in quotients if str(each.sides[1]) in head_counts(each))
    elif code.is_call("matmul", "bmm") or code.is_operation(ast.MatMult):
        keys = (code.sides or code.arguments)[-1]
        if str(keys).lower() in ("k", "key", "keys"):
            yield keys.followed_by(".transpose(-2, -1)")
