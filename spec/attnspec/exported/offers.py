"""An ONNX file as a component to check, and what a graph cannot show of the code that it was made from."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from math import isclose
from pathlib import Path
from typing import Any

from attnspec.adapter import Call, TorchComponent, component
from attnspec.bind.binding import Binding
from attnspec.exported.arguments import infer_arguments
from attnspec.exported.binding import bench_for, bind, described
from attnspec.exported.citations import COMPONENT
from attnspec.exported.files import BadGraph, read_model
from attnspec.exported.model import OnnxModel
from attnspec.exported.weights import sort_constants
from attnspec.loader import LoadError
from attnspec.loader.sources import shown
from attnspec.observe.observation import Observation
from attnspec.observe.specimen import Specimen
from attnspec.paper.cases import Sizes
from attnspec.paper.tolerance import close
from attnspec.parts.attention import Attention
from attnspec.parts.model import Run
from attnspec.result import Component, Options
from attnspec.subject import Subject
from attnspec.trace.graph import array, is_dense, is_product, on_source_side, upstream
from attnspec.trace.tape import Node

_KINDS_NOT_SHOWN = ("model", "resizable")  # they are about the module and its constructor
NOTE = (
    "A graph does not show dropout, gradients, training mode, state, shared weights or other sizes, "
    "so the rules on those do not apply. Nor does it show what its exporter dropped as unused."
)


@dataclass
class GraphComponent(TorchComponent):
    model: OnnxModel = field(kw_only=True)  # with the weights of the file

    def subject(self, options: Options) -> Subject:
        if options.by_hand:
            return self._unchecked("A graph does not show whose code computed it. Leave out --by-hand.")
        if router := self._unread_router():
            return self._unchecked(f"It chooses experts at {router.place.cited}. Export their mixture by itself.")
        subject = super().subject(options)
        attentions = [part for part in subject.of("attention") if isinstance(part, Attention)]
        if doubt := next(filter(None, map(_equal_weights, attentions)), None):
            return self._unchecked(doubt)
        as_stored = cache(self._attentions_as_stored)
        for number, attention in enumerate(attentions):
            attention.why_scaled_so = partial(_why_unscaled, as_stored, number)
            infer_arguments(attention)
        subject.parts = [(kind, part) for kind, part in subject.parts if kind not in _KINDS_NOT_SHOWN]
        for run in (part for part in subject.of("run") if isinstance(part, Run)):
            run.gpus = None
        if any(a.from_tokens and a.predicts_tokens for a in attentions) and (
            stale := self._output_of_the_first_token()
        ):
            doubt = f"No token but the first moves its output at {stale.place.cited}. Does it read the wrong position?"
            subject.components += self._unchecked(doubt).components
        subject.notes.append(NOTE)
        return subject

    def _unchecked(self, reason: str) -> Subject:
        return Subject([Component(self.recipe.name, "unknown", False, reason, self.assumed)])

    def _unread_router(self) -> Node | None:
        """One whose experts are not read: unless they are the whole graph, no module shows where they end."""
        if not any(step.op in ("TopK", "ArgMax") for step in self.model.body.every_step()):
            return None
        run = Specimen(self.recipe, self.recipe.sizes).record(self.recipe.call, "open", {})
        for choice in () if run.error or run.graph.routers else run.graph.choices:
            if any(map(is_dense, upstream(choice.parents[:1], lambda node: is_dense(node) or is_product(node)))):
                return choice
        return None

    def _output_of_the_first_token(self) -> Node | None:
        """As `logits[:, 0]` of a causal model is. Only a decoding loop would show that to be a fault."""
        run = Specimen(self.recipe, self.recipe.sizes).record(self.recipe.call, "open", {})
        graph, batch = run.graph, self.recipe.sizes.B

        def moves(output: Node, positions: slice) -> bool:
            given = {start: graph.sequence(start).copy() for start in graph.starts if not on_source_side(start)}
            for x in given.values():
                x[:, positions] += graph.random.standard_normal(x[:, positions].shape)
            (other,) = graph.replay({start: graph.native(start, x) for start, x in given.items()}, [output])
            return not close(array(other), array(output.value))

        single = (node for node in run.results if node.roots and node.shape[:-1] in ((batch,), (batch, 1)))
        return next((node for node in single if not moves(node, slice(1, None)) and moves(node, slice(1))), None)

    def _attentions_as_stored(self) -> list[Attention]:
        return Observation(replace(self.recipe, build=lambda _: self.model.frozen()), self.recipe.sizes).attentions


def _equal_weights(attention: Attention) -> str | None:
    """Copies of one module have equal weights until they are trained, and an exporter keeps just one of those."""
    q, k, v = projections = attention.projections
    if not all(projection.projected for projection in projections):
        return None
    if q.shares_weights_with(k) and k.shares_weights_with(v):
        what = "Q, K and V"
    elif attention.sizes.h > 1 and all(p.is_split and p.distinct_heads == 1 for p in projections):
        what = "all the heads"
    else:
        return None
    return (
        f"In the attention at {attention.place.cited}, {what} have the same weights. In a trained model that is a "
        "fault. If they are untrained copies, give each its own random weights, and export again."
    )


def _why_unscaled(as_stored: Callable[[], list[Attention]], number: int) -> str | None:
    """An optimiser may fold 1/√d_k, or one of its two roots, into W^Q or W^K. They then differ from W^V in size."""
    a = as_stored()[number]
    excess = a.scoring.factor**2 * a.sizes.d_k  # the scores' variance, over the paper's
    q, k, v = (float(x.var()) for x in (a.q, a.k, a.v))
    may_be_folded = any(isclose(excess, a.sizes.d_k**power, rel_tol=1e-3) for power in (1, 0.5))
    if may_be_folded and not (max(q, k, v) < 1.8 * min(q, k, v)):
        return "its stored W^Q, W^K and W^V differ in size, so the scale may be folded into them"
    return None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadGraph as error:
        raise LoadError(f"{shown(path)} {error}") from error


def _component(model: OnnxModel, call: Call, **options: Any) -> GraphComponent:
    offer = component(lambda _: model.with_own_weights(), trains=False, **options)(call)
    return GraphComponent(offer.recipe, trained=lambda: model, model=model)


def _bound(path: Path) -> tuple[OnnxModel, Binding]:
    with _naming(path):
        model = OnnxModel(read_model(path), path)
        return model, bind(model)


def adapter_text(path: Path) -> str:
    """The call that `offer_of` works out, as an adapter file."""
    binding = _bound(path)[1]
    sizes = [f"{name}={size}" for name, size in asdict(binding.guess.sizes).items() if size != getattr(Sizes, name)]
    arguments = [repr(Path(shown(path)).as_posix()), f"sizes=attnspec.Sizes({', '.join(sizes)})"]
    arguments += [f"{name}={value}" for name, value in binding.options.items() if value]
    decorator = f"@attnspec.onnx_component({', '.join(arguments)})"
    return f"import torch\n\nimport attnspec\n\n\n{decorator}\n{binding.guess.function('check_model')}\n"


def offer_of(path: Path) -> GraphComponent:
    """With the call worked out. Raises LoadError."""
    model, binding = _bound(path)
    guess, sizes = binding.guess, binding.guess.sizes
    offer = _component(model, bench_for(model).call(guess), name=COMPONENT, sizes=sizes, **binding.options)
    assert binding.plan
    offer.assumed = "; ".join([described(binding.plan, sizes), *binding.remarks])
    return offer


def onnx_component(path: str | os.PathLike[str], **options: Any) -> Callable[[Call], GraphComponent]:
    """As `attnspec.component`, for a function that takes the graph as a module and calls it."""

    def offer(call: Call) -> GraphComponent:
        file = Path(call.__code__.co_filename).parent / path
        with _naming(file):
            model = OnnxModel(read_model(file), file)
        found = _component(model, call, **{"name": COMPONENT} | options)
        run = Specimen(replace(found.recipe, build=lambda _: model), found.recipe.sizes).record(call, "open", {})
        sort_constants(model, run.tape)
        return found

    return offer
