"""Causes in the decoding of a real run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnspec.causes.cause import ANY_FAULT, Cause, Sign
from attnspec.causes.stepping_signs import CACHE_CLAUSES, WHAT_IT_SEES, symptom_sign
from attnspec.causes.watched_training import models_at
from attnspec.parts.steppings import Stepping
from attnspec.parts.watched import Sentence

if TYPE_CHECKING:
    from attnspec.mending.code import Code, Edit

decodes_in_training_mode = Cause(
    "decodes-in-training-mode",
    "fault",
    summary="The model decodes in training mode, so dropout changes each step at random.",
    help="call model.eval() before decoding. torch.no_grad() does not turn dropout off.",
    wrong="output = greedy(model, source)",
    right="output = greedy(model.eval(), source)",
)


@decodes_in_training_mode.recogniser("decoding.dropout")
def _drops_in_training_mode(sentence: Sentence) -> Sign:
    rates = f"{len(sentence.dropouts)} dropouts were at work, the first at a rate of {sentence.dropouts[0][1]:g}"
    return Sign(sentence.place, f"decodes with the model in training mode: {rates}.")


@decodes_in_training_mode.mend
def _evaluate_before_the_loop(code: Code) -> Iterator[Edit]:
    yield from (part.renamed("eval") for part in code.parts() if part.is_call("train") and part.arguments[1:] == [])
    if (loop := code.inside(ast.For, ast.While)) and not _would_train_in_evaluation_mode(code, loop):
        is_a_method = code.has_self and "forward" in (getattr(part.node, "name", "") for part in code.in_class())
        models = ["self"] if is_a_method else models_at(code)
        for model in models:
            yield from (start.with_line_before(f"{model}.eval()") for start in (_first_call_of(model, loop), loop))


def _first_call_of(model: str, loop: Code) -> Code:
    """The loop, or in a function that does not train, an earlier call of the model, such as that of its encoder."""
    if not loop.inside(ast.FunctionDef) or any(part.is_call("backward") for part in loop.in_function()):
        return loop
    calls = (part for part in loop.in_function() if part.is_call() and f"{part.callee}.".startswith(f"{model}."))
    return next((call for call in calls if call.precedes(loop) and call.statement in loop.block), loop)


def _would_train_in_evaluation_mode(code: Code, loop: Code) -> bool:
    """Whether a loop around the decoding trains, and never calls `train`.

    An `eval` would then be a new fault, and the watched run might end before that shows.
    """
    function = code.inside(ast.FunctionDef)
    name = getattr(function and function.node, "name", "")
    starts = [loop, *(part for part in code.in_file() if name and part.is_call() and part.name == name)]
    around = [outer for start in starts for outer in start.ancestors() if isinstance(outer.node, ast.For | ast.While)]
    called = {part.name for outer in around for part in outer.parts() if part.is_call()}
    return "train" not in called and bool(called & {"backward", "step"})


reads_wrong_position = Cause(
    "reads-wrong-position",
    "fault",
    summary="Decoding chooses the next token from the logits of another position than the newest.",
    help="take the logits of the last token so far, along the axis that is time in your layout.",
    wrong="token = logits[:, 0].argmax(-1)",
    right="token = logits[:, -1].argmax(-1)",
)


@reads_wrong_position.recogniser("decoding.newest")
def _reads_an_old_position(sentence: Sentence) -> Sign:
    last = [reading for reading in sentence.readings if reading.newest not in reading.read][-1]
    return Sign(last.place, f"chooses from position {last.read[-1]} when the newest is position {last.newest}.")


@reads_wrong_position.mend
def _read_the_last_position(code: Code) -> Iterator[Edit]:
    if isinstance(code.node, ast.Subscript):
        yield from (index.becomes(-1) for index in code.at(code.node.slice).parts() if index.number == 0)


start_token_differs = Cause(
    "start-token-differs",
    "fault",
    summary="Decoding starts from another token than every target of training did.",
    help="begin with the start token that the training targets begin with.",
    wrong="tokens = torch.zeros(1, 1, dtype=torch.long)",
    right="tokens = torch.tensor([[start_id]])",
)


@start_token_differs.recogniser("decoding.start")
def _starts_otherwise(sentence: Sentence) -> Sign:
    says = f"decodes from id {sentence.start}, and every target of the first batch began with {sentence.trained_start}."
    return Sign(sentence.place, says)


context_lost = Cause(
    "context-lost",
    "fault",
    summary="A decoding step is given only the last token and no cache, or a context that is cropped at the wrong end.",
    help="give the model every token so far, or the latest that fit.",
    wrong="logits = model(tokens[:, :block_size])",
    right="logits = model(tokens[:, -block_size:])",
)


@context_lost.recogniser("decoding.context")
def _is_not_given_its_tokens(sentence: Sentence) -> Sign:
    if sentence.loses == "newest":
        return Sign(sentence.place, "gives the model the same tokens 3 steps in a row: the newest are cropped off.")
    return Sign(sentence.place, "gives the model one token and no cache: after 3 steps its attention has 1 key.")


@context_lost.recogniser(*CACHE_CLAUSES)
def _steps_lack_the_earlier_tokens(stepping: Stepping) -> Sign | None:
    says = f"gives the model neither the earlier tokens nor their cache: {WHAT_IT_SEES}."
    return symptom_sign(stepping, "not kept", says)


decoding_differs = Cause(
    "decoding-differs",
    "fault",
    summary="Decoding computes something else from a prefix than training did, as when it skips a step of forward.",
    help="have forward and the decoding loop share one path, with the same scale, positions and masks.",
    wrong="memory = model.encoder(model.embed(source))",
    right="memory = model.encode(source)",
)


@decoding_differs.recogniser("decoding.as-trained")
def _differs_from_training(sentence: Sentence) -> Sign:
    says = (
        "computes another result from a prefix than training's pass does from the same tokens: they differ by "
        f"{sentence.from_training:.2g} of their size."
    )
    return Sign(sentence.place, says, unless=ANY_FAULT)
