"""What a run shows a definition to be: a part of a Transformer, or another kind of network."""

import re

from torch import nn

from attnspec.account.candidates import is_named_for_a_transformer
from attnspec.bind.catalogue import Definition
from attnspec.bind.traits import holds_attention
from attnspec.bind.trials import Trial
from attnspec.observe.specimen import Pass
from attnspec.observe.wiring import Wiring
from attnspec.trace.graph import is_dense, is_product, on_source_side
from attnspec.trace.vocabulary import RECURRENT

_NOTHING_SEEN = "no part of a Transformer was seen in it"


def is_recurrent(run: Pass) -> bool:
    return any(node.op in RECURRENT for node in run.graph.live)


def is_small_part(trial: Trial, definition: Definition) -> bool:
    """For a run with no attention: whether it is one feed-forward, one norm or the embeddings, and nothing more."""
    wiring, name, build = trial.wiring, definition.name, trial.guess.build
    unrouted = (node for node in wiring.graph.live if not wiring.graph.is_routed(node))
    has_other_maps = any(is_dense(node) and node not in wiring.in_blocks for node in unrouted)
    if wiring.run.tape.exits or has_other_maps or len(wiring.networks) > 1:
        return False
    if wiring.networks and wiring.networks[0].kind == "mixture":
        return True
    if wiring.networks:  # any perceptron has this form if its input and its output are given the same width
        takes_one_width = build.count("s.d_model") == 1 and ("s.d_ff" in build or name == "MLP")
        return takes_one_width or bool(re.search(r"(?i)feed|ffn?\b|^ff|position", name))
    if wiring.run.tape.lookups or not wiring.norms:
        return bool(re.search("(?i)emb|pos|enc|input", name)) or definition.has_sinusoids
    return len(wiring.norms) == 1 and (wiring.norms[0].key.op != "batch_norm" or "layer" in name.lower())


def is_siamese(wiring: Wiring) -> bool:
    """Whether one stack is run on each of two sequences, and no attention joins them."""
    steps = [step for stack in wiring.stacks for layer in stack for step in layer]
    on_source = {step.block.identity for step in steps if on_source_side(step.block.start)}
    on_target = {step.block.identity for step in steps if not on_source_side(step.block.start)}
    return bool(on_source) and on_source == on_target and not any(step.memory for step in steps)


def is_wrapper(run: Pass) -> bool:
    """Whether one module inside it runs all of its attentions."""
    around = [{call.module for call in site.call.chain()} for site in run.sites]
    return bool(set.intersection(*around) - {run.module, None})


def why_not_another_network(run: Pass, definition: Definition) -> str | None:
    """Why this run does not show the module to be another kind of network. None if it does."""
    if run.tape.exits:
        return f"it leaves torch at {run.tape.exits[0].cited}, and what it does there cannot be watched"
    if is_recurrent(run):
        return "it joins a recurrent layer to multi-head attention, which no rule covers" if _has_heads(run) else None
    live = run.graph.live
    softmaxes = [node for node in live if node.op == "softmax"]
    if any(softmax.follows(node) for node in live if is_product(node) for softmax in softmaxes):
        return "its attention could not be read"
    if kernel := next((node for node in live if len(node.live_parents) > 2 and not node.is_torchs), None):
        return f"it calls `{kernel.op}` at {kernel.place.cited}, whose inside cannot be watched"
    if not run.results or holds_attention(definition):
        return _NOTHING_SEEN
    return _NOTHING_SEEN if is_named_for_a_transformer(definition) and _is_unfinished(run) else None


def _has_heads(run: Pass) -> bool:
    """Whether some softmax weighs the keys for several heads and queries, as that of a recurrent decoder does not."""
    if any(isinstance(call.module, nn.MultiheadAttention) for call in run.tape.stack.calls):
        return True
    softmaxes = [node for node in run.graph.live if node.op == "softmax" and len(node.shape) > 3]
    return any(node.follows(softmax) for node in run.graph.live if is_product(node) for softmax in softmaxes)


def _is_unfinished(run: Pass) -> bool:
    """Whether it does nothing to its input, or leaves some of its matrices unused."""
    matrices = [p for p in run.module.parameters() if p.dim() > 1] if isinstance(run.module, nn.Module) else []
    works = any(node.call.caller and node.op not in ("dropout", "clone") for node in run.graph.live)
    return not works or not all(map(run.tape.known, matrices))
