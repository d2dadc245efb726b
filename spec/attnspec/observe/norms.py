"""Find the norms in a recorded pass, however they are written, and measure them."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from attnspec.observe.blocks import Block, has_learned_factor
from attnspec.observe.constructor_lines import module_built_at
from attnspec.observe.raw_data import data_inputs, preparation
from attnspec.observe.replacing import replaceable
from attnspec.observe.scores import Scores
from attnspec.observe.specimen import Pass
from attnspec.parts.norms import Norm
from attnspec.subject import Place
from attnspec.trace.graph import Graph, array, dominator, is_dense, is_shift, is_spatial
from attnspec.trace.settings import setting_that_picks_the_callee, setting_that_runs
from attnspec.trace.tape import Node
from attnspec.trace.vocabulary import CASTS, NORMS, REDUCTIONS, SCALINGS


def find_norms(graph: Graph, taken: set[Node]) -> Iterator[Block]:
    """`taken` holds the steps that belong to other blocks."""
    for node in graph.live:
        if node in taken or graph.is_routed(node) or not (start := norm_input(graph, node)):
            continue
        if end := graph.as_sequence(_after_gain_and_bias(_end_of_module(graph, node))):
            block = Block(graph, "norm", start, graph.origin(end) or end, node, node.call)
            taken = taken | set(block.inside)
            yield block


def norm_input(graph: Graph, node: Node) -> Node | None:
    """The sequence that this step normalises, if it is a norm's key step."""
    if node.op in NORMS:
        return _input_of_torchs_norm(graph, node)
    if node.op == "tanh":  # Dynamic Tanh: gain · tanh(αx) + bias
        scaled = node.live_parents[0]
        is_dynamic = has_learned_factor(scaled) and _after_gain_and_bias(node) is not node
        return graph.origin(scaled.live_parents[0]) if is_dynamic else None
    if node.op in SCALINGS and len(node.live_parents) == 2:
        return _divided_by_own_statistic(graph, node)
    return None


def _input_of_torchs_norm(graph: Graph, node: Node) -> Node | None:
    given = node.live_parents[0]
    start = _before_centring(graph, given) if node.op == "normalize" else graph.origin(given)
    is_slice = start and graph.axes(given) and start.value.numel() > given.value.numel()
    return given if is_slice else start


def _divided_by_own_statistic(graph: Graph, quotient: Node) -> Node | None:
    if not (start := dominator(quotient.live_parents)):
        return None
    steps = graph.between([start], [quotient])
    is_softmax_or_gate = start.op == "exp" or any(step.op == "exp" or is_dense(step) for step in steps)
    if is_softmax_or_gate or not any(step.op in REDUCTIONS for step in steps):
        return None
    return _before_centring(graph, start)


def _before_centring(graph: Graph, node: Node) -> Node | None:
    if is_shift(node):
        node = dominator(node.live_parents) or node
    return graph.origin(node)


def _end_of_module(graph: Graph, key: Node) -> Node:
    """The last step of the norm.

    In a module that is named a norm and reads one tensor, every later step is part of it, right or wrong.
    """
    owner = key.call.owner()
    if key.op in NORMS or "norm" not in owner.name.lower():
        return key
    inside = [node for node in graph.live if owner in node.call.chain()]
    inputs = {parent for node in inside for parent in node.live_parents} - set(inside)
    return inside[-1] if len(inputs) == 1 and all(node.call.owner() is owner for node in inside) else key


def _after_gain_and_bias(node: Node) -> Node:
    """Go past the factors, terms and casts that follow. After a learned one, stay within its module."""
    while len(node.children) == 1 and _is_gain_bias_or_cast(child := node.children[0]):
        if any(constant.learned for constant in node.constants) and child.call.owner() is not node.call.owner():
            break
        node = child
    return node


def _is_gain_bias_or_cast(node: Node) -> bool:
    by_vectors = all(sum(side > 1 for side in constant.shape) <= 1 for constant in node.constants)
    return len(node.live_parents) == 1 and (node.op in CASTS or (node.op in ("mul", "add", "addcmul") and by_vectors))


def observe_norm(run: Pass, block: Block) -> Norm:
    graph, module = block.graph, block.call.owner().module
    statistic = next((node for node in reversed(block.inside) if node.op in REDUCTIONS), block.key)
    is_built_for_several_axes = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) > 1
    return Norm(
        place=block.key.place,
        op=block.key.op,
        centres=block.key.op in NORMS - {"rms_norm", "normalize"} or any(map(is_shift, block.inside)),
        why_across=partial(_why_across, run, block),
        input=graph.random.standard_normal(graph.sequence(block.start).shape),
        run=graph.function(block.start, block.end),
        parameters=[array(parameter.value).ravel() for parameter in block.weights],
        statistics_at=_built_at(block) if is_built_for_several_axes else statistic.place,
        root_at=next((node for node in block.inside if node.op in ("sqrt", "rsqrt", "reciprocal")), block.key).place,
        built_at=partial(_built_at, block),
        setting=lambda: setting_that_runs(_built_at(block)) or setting_that_picks_the_callee(_built_at(block)),
        recorded_input=graph.sequence(block.start),
        recorded_output=replaceable(run, block.end),
    )


def _why_across(run: Pass, norm: Block) -> str | None:
    """Evidence that statistics across positions or samples are meant. A model of tokens has none."""
    if run.tape.lookups:
        return None
    is_for_channels = norm.key.op in ("group_norm", "instance_norm", "batch_norm")
    if is_for_channels and (is_spatial(norm.key.live_parents[0]) or _is_given_a_feature_map(norm.graph)):
        return "it is given a feature map, which convolutional networks normalise so"
    if norm.start in preparation(run):
        return "it standardises the data before that is embedded"
    if is_for_channels and norm.graph.axes(norm.key) == (0, 2, 1) and data_inputs(run) and _hides_nothing(run):
        return "the features are moved to its channels, in a model of raw data that hides no position"
    return None


def _hides_nothing(run: Pass) -> bool:
    """Whether no mask is passed or made. Statistics across positions would get around one."""
    takes_masks = any(not node.roots for node in run.tape.inputs.values())
    return not takes_masks and all(Scores(site).sees.all() for site in run.sites)


def _is_given_a_feature_map(graph: Graph) -> bool:
    """Whether the adapter hands the component a value with its channels first."""
    handed = (
        parent for node in graph.live if node.call.caller for parent in node.live_parents if not parent.call.caller
    )
    return any(len(node.shape) == 4 or graph.axes(node) == (0, 2, 1) for node in handed)


def _built_at(norm: Block) -> Place:
    """The line that builds a norm's module; or the norm's own line, if it is written out in a layer."""
    owner = norm.call.owner()
    if any(is_dense(node) for node in norm.graph.live if owner in node.call.chain()):
        return norm.key.place
    return module_built_at(owner, norm.key.place)
