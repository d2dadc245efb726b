"""`attnspec shapes`: the design and the shape table, observed from a real forward pass."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from attnspec.cli.common import add_limits, in_a_worker
from attnspec.loader import LoadError
from attnspec.report.terminal import show
from attnspec.report.text import columns, shape_table
from attnspec.result import Options, ShapeTable
from attnspec.settings import UsageError
from attnspec.subject import Offer

TUTORIAL = {"d_model": 512, "h": 8, "d_k": 64, "d_v": 64}
BATCH = {"B": 2, "L": 10, "S": 10}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help="as for `attnspec check` (default: the reference)")
    parser.add_argument("--config", metavar="FILE", help="take the sizes from its [model], and B=2, L=10")
    add_limits(parser)


def run(arguments: Namespace) -> int:
    sizes = {} if arguments.target else TUTORIAL | BATCH
    if arguments.config:
        sizes = _sizes_in(arguments.config) | BATCH
    designs, tables = in_a_worker(partial(_tables, sizes), arguments.target or "attnref", arguments)
    show("\n\n".join([*designs, *map(shape_table, tables)]) + "\n")
    return 0


def _sizes_in(config: str) -> dict[str, int]:
    from attnref.config import ConfigError, load_config

    try:
        model = load_config(config).model
    except ConfigError as error:
        raise UsageError(error) from error
    if model is None:
        raise UsageError(f"{config}: there is no [model] section; add one with d_model and h")
    return {name: getattr(model, name) for name in TUTORIAL}


def _tables(sizes: dict[str, int], target: str) -> tuple[list[str], list[ShapeTable]]:
    from attnspec.adapter import TorchComponent, unchecked
    from attnspec.checker import cited, inventory_of
    from attnspec.observe.shapes import shape_tables

    with inventory_of(target) as inventory:
        offers = list(inventory.offers())
        recipes = [offer.recipe for offer in offers if isinstance(offer, TorchComponent) and offer.padding is None]
        recipes = [recipe for recipe in recipes if not recipe.flag]
        if target == "attnref":
            recipes = [recipe for recipe in recipes if recipe.name == "MultiHeadAttention"][:1]
        tables, reasons = shape_tables([replace(r, sizes=replace(r.sizes, **sizes)) for r in recipes], sizes)
        if not tables:
            reasons += [f"{offer.name}: {offer.reason}" for offer in offers if isinstance(offer, unchecked)]
            raise LoadError(" ".join([f"no attention of {target} could be run.", *reasons[:1]]))
        tables, designs = cited(tables), [] if target == "attnref" else list(measured(offers))
    if target == "attnref":  # its lines are of no use to the user
        tables = [replace(t, stages=[replace(s, file=None, line=None) for s in t.stages]) for t in tables]
    return designs, tables


def measured(offers: list[Offer]) -> Iterator[str]:
    """Of each component with an attention that is no part of another. They are measured at a check's small sizes."""
    from attnspec.adapter import TorchComponent
    from attnspec.checker import check_subject
    from attnspec.observe.design import design_rows

    components = [o for o in offers if isinstance(o, TorchComponent) and o.padding is None and not o.recipe.partial]
    usual = {offer.recipe.name: offer for offer in reversed(components) if not offer.recipe.flag}
    for name, offer in reversed(usual.items()):
        subject = offer.subject(Options())
        if subject.of("attention"):
            under_flags = [other.recipe for other in components if other.recipe.flag and other.recipe.name == name]
            findings = check_subject(name, subject, Options()).findings
            variants = sorted({finding.cause for finding in findings if finding.level == "variant"})
            rows = [("built as", offer.assumed.partition(", called as")[0])] if offer.assumed else []
            rows += [*design_rows(offer.recipe, subject, under_flags), ("variants", ", ".join(variants) or "none")]
            yield "\n".join([f"{name}, as measured", *(f"  {line}" for line in columns(rows))])
