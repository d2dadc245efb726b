"""Causes in a mixture of experts."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import Cause, Sign
from attnspec.parts.mixtures import Mixture

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

experts_mix_tokens = Cause(
    "experts-mix-tokens",
    "fault",
    summary="A routed token's output depends on other tokens or samples, or lands in another's place.",
    help="take the softmax over the experts, and put the tokens back in the order in which they were flattened.",
    wrong="weights = self.router(x.view(B * L, d_model)).softmax(dim=0)",
    right="weights = self.router(x.view(B * L, d_model)).softmax(dim=-1)",
    defect=True,
    explains=("experts-mismatched", "samples-mixed"),
)


@experts_mix_tokens.recogniser("experts.tokens")
def _mixes_tokens(mixture: Mixture) -> Sign:
    place, moved = mixture.by_other_tokens()
    return Sign(place, f"mixes the tokens that it routes: others move a token's output by {moved:.2g} of its size.")


@experts_mix_tokens.mend
def _normalise_each_tokens_weights(code: Code) -> Iterator[Edit]:
    if code.is_call("softmax"):
        yield code.with_argument(1, "dim", -1)
    elif code.is_call("sum"):
        yield code.called_as("sum(-1, keepdim=True)")


experts_unweighted = Cause(
    "experts-unweighted",
    "fault",
    summary="The experts' outputs are not multiplied by the router's weights, so the router gets no gradient.",
    help="multiply each expert's output by the weight that the router gave it.",
    wrong="out.index_add_(0, rows, expert(x[rows]))",
    right="out.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])",
    published="hash layers, whose routing is fixed",
)


@experts_unweighted.recogniser("experts.router")
def _never_weighs(mixture: Mixture) -> Sign | None:
    says = "takes its experts' outputs without the router's weights, so the router's gradient is 0."
    return None if mixture.weighed_at else Sign(mixture.combined_at, says)


@experts_unweighted.mend
def _keep_the_weighted_outputs(code: Code) -> Iterator[Edit]:
    return code.results_kept()


router_weight_constant = Cause(
    "router-weight-constant",
    "fault",
    summary="The weights are normalised until they are constant, as one chosen expert's always is 1.",
    help="with one expert for each token, take the softmax over all the experts, and do not normalise again.",
    wrong="scores, chosen = self.router(x).topk(1)\nweights = scores.softmax(dim=-1)\n",
    right="weights, chosen = self.router(x).softmax(dim=-1).topk(1)",
    published="routers that only a balancing loss trains",
)


@router_weight_constant.recogniser("experts.router")
def _has_constant_weights(mixture: Mixture) -> Sign:
    says = (
        f"chooses {mixture.chosen} of its experts, with weights that no score changes, so the router's gradient is 0."
    )
    return Sign(mixture.normalised_at, says)


experts_overwritten = Cause(
    "experts-overwritten",
    "fault",
    summary="One expert's output replaces another's, where they should be added.",
    help="add each output to the sum. `out[rows] += y` adds only once to a row that is named twice: use index_add.",
    wrong="out[rows] = expert(x[rows]) * weights[rows, slot, None]",
    right="out.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])",
    defect=True,
    explains=("parameters-unused",),
)


@experts_overwritten.recogniser("experts.sum")
def _loses_outputs(mixture: Mixture) -> Iterator[Sign]:
    for place in dict.fromkeys(loss.place for loss in mixture.losses()):
        count = sum(loss.rows for loss in mixture.losses() if loss.place == place)
        yield Sign(place, f"overwrites {count} of its experts' outputs with others, where it should add them.")


@experts_overwritten.mend
def _add_each_experts_output(code: Code) -> Iterator[Edit]:
    match code.statement.node:
        case ast.Assign([ast.Subscript() as rows], value):
            yield code.statement.becomes(f"{code.at(rows)} += {code.at(value)}")
        case ast.AugAssign(ast.Subscript(total, rows), ast.Add(), value):
            yield code.statement.becomes(f"{code.at(total)}.index_add_(0, {code.at(rows)}, {code.at(value)})")


experts_raw_scores = Cause(
    "experts-raw-scores",
    "fault",
    summary="The router's raw scores serve as weights, so some are negative.",
    help="put the scores through a softmax or a sigmoid.",
    wrong="weights, chosen = self.router(x).topk(2)",
    right="weights, chosen = self.router(x).softmax(dim=-1).topk(2)",
)


@experts_raw_scores.recogniser("experts.weights")
def _has_negative_weights(mixture: Mixture) -> Sign | None:
    least = min(share.weight for share in mixture.shares())
    return Sign(mixture.normalised_at, f"gives its experts weights as low as {least:.2g}.") if least <= 0 else None


experts_mismatched = Cause(
    "experts-mismatched",
    "fault",
    summary="An expert's output gets the weight of another, or a token goes to another expert than it chose.",
    help="pick the weights by a choice's rank, and the experts by the index that was chosen.",
    wrong="y = expert(x[rows]) * weights[rows, 0, None]",
    right="y = expert(x[rows]) * weights[rows, slot, None]",
    defect=True,
    explains=("parameters-unused",),
)


@experts_mismatched.recogniser("experts.weights")
def _takes_anothers_weight(mixture: Mixture) -> Sign:
    if mixture.doubled_weights:
        says = f"gives {mixture.doubled_weights} of {len(mixture.shares())} outputs the weight of another expert."
        return Sign(mixture.weighed_at or mixture.place, says)
    says = "does not send each token to the expert whose weight it then applies."
    return Sign(mixture.strays[0].called_at, says)


@experts_mismatched.mend
def _index_by_the_loop(code: Code) -> Iterator[Edit]:
    return code.with_other_indices()
