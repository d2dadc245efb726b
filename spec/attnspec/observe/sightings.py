"""Which kinds of part a recorded pass holds, and whose code computed each: the user's own, or a library's.

A part that a library computes is a *loan*, and that library is its *lender*.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from torch import nn

from attnspec.loader.modules import in_site_packages, places_of
from attnspec.observe.blocks import Block
from attnspec.observe.observation import Observation
from attnspec.observe.sites import Site
from attnspec.observe.sublayers import TracedLayer
from attnspec.observe.wiring import scope_of
from attnspec.parts.attention import Attention
from attnspec.parts.embeddings import Embedding
from attnspec.parts.required import Loan, Sighting
from attnspec.subject import Subject
from attnspec.trace.frames import Call, is_users
from attnspec.trace.tape import Node, Tape
from attnspec.trace.vocabulary import NORMS

# Torch's other layers, such as Linear and Sequential, are no loans: parts that are written by hand use them too.
_READY_MADE = (
    *(nn.MultiheadAttention, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)
_WHOLE_ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")


def observe_sightings(observation: Observation, subject: Subject) -> Iterator[Sighting]:
    """Each part in the pass, with any loan. `subject` holds what has been observed of this component."""
    wiring, tape = observation.wiring, observation.open.tape
    attentions = [part for part in subject.of("attention") if isinstance(part, Attention)]
    for site in wiring.run.sites:
        for kind in _kinds_of(site, observation, attentions):
            yield Sighting(kind, site.products[0].place, _loan_of_attention(tape, site.products + site.mixes))
    for network in wiring.networks:
        yield Sighting("feed-forward", network.key.place, _loan([network.key], network.call))
    for norm in wiring.norms:
        yield Sighting("norm", norm.key.place, _loan_of_norm(norm))
    for lookup in tape.lookups:
        yield Sighting("embedding", lookup.place, _loan([lookup], lookup.call))
    yield from _positions(subject, attentions, tape)

    for stack in wiring.stacks:
        layers = [layer for layer in stack if {sublayer.is_attention for sublayer in layer} == {True, False}]
        for layer in layers:
            yield Sighting("layer", layer[0].block.key.place, _loan_of_layers(tape, [layer], scope_of(layer)))
        if len(layers) > 1:
            yield Sighting("stack", layers[0][0].block.key.place, _loan_of_layers(tape, layers, tape.stack.root))
    if subject.components[0].kind == "model":
        mixes = [mix for site in wiring.run.sites for mix in site.mixes]
        loan = _loan_of_attention(tape, mixes) or _loan(wiring.graph.live, tape.stack.root)
        yield Sighting("model", wiring.run.output.place, loan)


def _kinds_of(site: Site, observation: Observation, attentions: list[Attention]) -> Iterator[str]:
    is_projected = bool(site.feeds[0].linear_maps)
    yield "attention"
    if site.h > 1 and is_projected:
        yield "multi-head"
    # Alone, an attention of (q, k, v) crosses only because the check gives it two sequences.
    is_made_to_cross = is_projected and not observation.recipe.partial and not any(a.takes_three for a in attentions)
    if site.keys_are_stack_input or (site.crosses and (is_made_to_cross or not observation.wiring.alone)):
        yield "cross-attention"


def _positions(subject: Subject, attentions: list[Attention], tape: Tape) -> Iterator[Sighting]:
    for embedding in subject.of("embedding"):
        if isinstance(embedding, Embedding) and (embedding.has_table or embedding.rotated):
            sums = [node for node in tape.nodes if node.place == embedding.table_place and node.roots]
            yield Sighting("positions", embedding.table_place, _loan(sums[:1], sums[0].call) if sums else None)
    yield from (Sighting("positions", attention.place) for attention in attentions if attention.has_positions)


def _loan_of_layers(tape: Tape, layers: list[TracedLayer], holder: Call) -> Loan | None:
    sublayers = [sublayer for layer in layers for sublayer in layer]
    mixes = [sublayer.block.key for sublayer in sublayers if sublayer.is_attention]
    nodes = [*(sublayer.block.key for sublayer in sublayers), *(sublayer.result for sublayer in sublayers)]
    return _loan_of_attention(tape, mixes) or _loan(nodes, holder)


def _loan_of_attention(tape: Tape, products: list[Node]) -> Loan | None:
    """The loan behind an attention's products.

    Here any installed library counts as a lender. For other parts it does not, since it may only give a decorator or
    an activation.
    """
    for node in products:
        if loan := _loan([node], node.call):
            return loan
        if (op := tape.composites.get((node.call, node.place, node.place.span))) in _WHOLE_ATTENTIONS:
            return Loan(node.place, f"torch.nn.functional.{op}")
        if in_site_packages(node.call.code.co_filename) and is_users(node.call.code.co_filename):
            return _borrowed(node.call)
    return None


def _loan_of_norm(norm: Block) -> Loan | None:
    key = norm.key
    if (loan := _loan([key], norm.call)) or key.op not in NORMS:
        return loan
    return Loan(key.place, f"torch.nn.functional.{key.op}") if _is_own(key.call) else _borrowed(key.call)


def _loan(nodes: Iterable[Node], holder: Call) -> Loan | None:
    """The first lender's call among those that lead from `holder` to one of these steps."""
    for node in nodes:
        is_at_holder = False
        for call in node.call.chain():
            is_at_holder |= call is holder
            if _is_lenders(call):
                return _borrowed(call)
            if is_at_holder and is_users(call.code.co_filename):
                break
    return None


def _is_lenders(call: Call) -> bool:
    file = call.code.co_filename
    return _is_in_reference(file) or (isinstance(call.module, _READY_MADE) and not is_users(file))


@cache
def _is_in_reference(file: str) -> bool:
    return any(Path(file).is_relative_to(folder.resolve()) for folder in places_of("attnref"))


def _borrowed(call: Call) -> Loan:
    """The loan for a lender's call, placed at the user's own line that leads to it."""
    while call.caller and call.caller.caller and not _is_own(call.caller):
        call = call.caller
    if _is_in_reference(call.code.co_filename):
        package = "attnref."
    else:
        package = "" if is_users(call.code.co_filename) else "torch.nn."
    return Loan(call.made_at, package + call.code.co_qualname.removesuffix(".forward"))


def _is_own(call: Call) -> bool:
    file = call.code.co_filename
    return is_users(file) and not _is_in_reference(file) and not in_site_packages(file)
