"""Build a component, give it weights that make faults visible, and record it on the fixed cases."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from operator import delitem, setitem
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.errors import describe
from attnspec.observe.convolutions import refuse_convolutions
from attnspec.observe.discovery import find_sites
from attnspec.observe.members import members, tensor_members
from attnspec.observe.miscalls import missing_return
from attnspec.observe.noise import QUICK_DRAWS, normal_
from attnspec.observe.padding import padding_of
from attnspec.observe.refused_signal_designs import refuse_pyramids
from attnspec.observe.sites import Site
from attnspec.paper.cases import VECTORS, Scenario, Sizes, case
from attnspec.paper.oracle import Array
from attnspec.subject import Place
from attnspec.trace.errors import OwnError, Unreadable, as_seen
from attnspec.trace.graph import Graph
from attnspec.trace.lines import Lines
from attnspec.trace.remedies import HALVES, Lenient
from attnspec.trace.stand_ins import stand_ins
from attnspec.trace.tape import Node, Tape, tensors_in
from attnspec.trace.vocabulary import PRODUCTS

Override = tuple[Any, str, object]  # an object or dict, a name in it, and the value that it is to have
_LARGEST_STATISTIC = 4096  # a buffer with more numbers is a table or a mask
MOST_PARAMETERS = 250_000_000
_UNSET = object()


@dataclass
class Recipe:
    """All that an adapter says about one component."""

    name: str
    build: Callable[[Sizes], Any]
    call: Callable[..., Any]
    sizes: Sizes = field(default_factory=Sizes)
    overrides: Callable[[Sizes], list[Override]] = lambda _: []
    causal: bool = False  # it is meant to be causal
    masks: bool = True  # the call passes every mask that the component needs
    positions: bool = True  # if it takes tokens, adding positions is its job
    w_o: bool = True  # if it is one attention, multiplying by W^O is its job
    certain: bool = False  # the call is valid, so an exception is a fault
    partial: bool = False  # it is checked inside a larger component too
    trains: bool = True  # the call is valid in training mode too
    longest: int | None = None  # the longest sequence that the code says that it takes
    flag: str | None = None  # it is built or called with this flag, which is not the default


@contextmanager
def _set_for_a_while(holder: Any, name: str, value: object) -> Iterator[None]:
    """Give an attribute or an item a value for a while."""
    holder = vars(holder) if isinstance(holder, ModuleType) else holder  # `getattr` on a module may import
    if isinstance(holder, dict):
        old, put, remove = holder.get(name, _UNSET), setitem, delitem
    else:
        old, put, remove = getattr(holder, name, _UNSET), setattr, delattr  # type: ignore[assignment]
    put(holder, name, value)
    try:
        yield
    finally:
        if old is _UNSET:
            remove(holder, name)
        else:
            put(holder, name, old)


@contextmanager
def overridden(overrides: list[Override], seed: int = 0) -> Iterator[None]:
    """Run the block with these overrides and this seed, and with gradients on."""
    with ExitStack() as stack:
        for override in overrides:
            stack.enter_context(_set_for_a_while(*override))
        torch.default_generator.manual_seed(seed)
        stack.enter_context(torch.enable_grad())
        yield


class Modes:
    """Switches a component between training and evaluation, with the modules that it holds unregistered."""

    def __init__(self, component: object) -> None:
        unregistered = [member for owner, name, member in members(component) if name in vars(owner)]
        self._roots = [module for module in (component, *unregistered) if isinstance(module, nn.Module)]
        self._modules = [module for root in self._roots for module in root.modules()]
        own = [module.train for module in self._modules if type(module).train is not nn.Module.train]
        self._is_plain = not own
        # A `train` that takes no `mode` is the user's training loop, and is never called.
        self._can_call_train = all("mode" in inspect.signature(train).parameters for train in own)

    def set(self, training: bool) -> None:
        if self._is_plain and all(module.training == training for module in self._modules):
            return
        for root in self._roots:
            if self._can_call_train:
                root.train(training)
            else:
                for module in root.modules():
                    module.training = training


def _randomise_weights(module: object) -> None:
    """Draw weights under which faults show. Small weights hide a wrong scale, and gains of 1 make norms look alike."""
    held = tensor_members(module)
    for tensor in (tensor for tensor in held if tensor.dtype in HALVES):
        tensor.data = tensor.data.float()
    for weight in {id(t): t for t in held if t.requires_grad and t.is_leaf and not nn.parameter.is_lazy(t)}.values():
        try:
            _redraw(weight)
        except Exception as error:
            raise OwnError(f"it could not draw other weights: {describe(error)}") from error


def _redraw(weight: Tensor) -> None:
    if 0 in weight.stride():  # it was expanded, so its numbers share their memory
        weight.data = weight.data.contiguous()
    data = torch.view_as_real(weight.data) if weight.is_complex() else weight.data
    sides = [side for side in weight.shape if side > 1]
    if len(sides) > 1:
        normal_(data, std=(sides[-1] if len(sides) == 2 else max(sides)) ** -0.5)
    else:
        data.nan_to_num_().clamp_(-1, 1).add_(torch.randn_like(data), alpha=0.2)


class TooLarge(Exception):
    """The component would have more parameters than a check allows."""


@contextmanager
def _parameters_limited_to(most: int) -> Iterator[None]:
    """Stops a constructor before it fills more memory than this many parameters take."""
    total = 0

    def count(_: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if total > most:
            raise TooLarge(f"at these sizes it has over {most // 10**6} million parameters")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


class Specimen:
    """One built instance."""

    def __init__(self, recipe: Recipe, sizes: Sizes, most: int = MOST_PARAMETERS) -> None:
        self.recipe, self.sizes, self.name = recipe, sizes, recipe.name
        self.located: dict[object, list[Array]] = {}  # where the rows of each form of attention come from
        self.building = Lenient(recipe.name).start(recipe.build)
        with self.conditions(), overridden([*QUICK_DRAWS]), _parameters_limited_to(most):
            with Lines().noting() as self.built_lines:
                self.module = self.build()
            _randomise_weights(self.module)
        held = tensor_members(self.module)
        self._is_lazy = any(isinstance(tensor, nn.UninitializedParameter) for tensor in held)
        self._tensors_as_built = len(held)

    def build(self) -> Any:
        """A new instance, with the weights that the code gives it.

        It is first built without the remedies, which slow down a constructor that fills a table in a loop.
        """
        if not torch.accelerator.is_available():
            with suppress(AssertionError, RuntimeError):
                built = self.recipe.build(self.sizes)
                if not any(tensor.dtype in HALVES for tensor in tensor_members(built)):
                    return built
        with self.building:
            return self.recipe.build(self.sizes)

    def conditions(self, seed: int = 0) -> AbstractContextManager[None]:
        return overridden([*stand_ins(), *self.recipe.overrides(self.sizes)], seed)

    def train(self, mode: bool) -> None:
        self._modes.set(mode)

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Training may update statistics in place, such as a router's balancing bias. They are put back afterwards."""
        self.train(training)
        buffers = self.module.buffers() if training and isinstance(self.module, nn.Module) else ()
        small = (each for each in buffers if not nn.parameter.is_lazy(each) and each.numel() <= _LARGEST_STATISTIC)
        kept = [(buffer, buffer.detach().clone()) for buffer in small]
        yield
        for buffer, numbers in kept:
            buffer.data = numbers

    @property
    def has_made_tensors(self) -> bool:
        """Whether a call has left it new ones, such as a table that is made when it is first needed."""
        return len(tensor_members(self.module)) > self._tensors_as_built

    @cached_property
    def _modes(self) -> Modes:
        return Modes(self.module)

    def resized(self, sizes: Sizes) -> "Specimen":
        """The same instance, to be called on inputs of other sizes."""
        other = copy(self)
        other.sizes, other._modes = sizes, self._modes
        return other

    def record(
        self,
        call: Callable[..., Any],
        scenario: Scenario,
        padding: dict[str, int],
        seed: int = 0,
        training: bool = False,
    ) -> "Pass":
        if self._is_lazy and not UnrecordedCall(self, call).error:  # its weights are made by its first call
            self._is_lazy = False
            with self.conditions():
                _randomise_weights(self.module)
        with self.in_mode(training):
            return Pass(self, call, case(self.sizes, scenario, padding), seed)


def wanted_by(call: Callable[..., Any]) -> list[str]:
    """The inputs that an adapter's function asks for: its parameters after the first."""
    return list(inspect.signature(call).parameters)[1:]


def as_tensors(inputs: dict[str, Array], names: list[str]) -> dict[str, Tensor]:
    """The named inputs as tensors. Vectors take gradients, and are cloned so that code may change them in place."""
    return {name: torch.tensor(inputs[name], requires_grad=name in VECTORS).clone() for name in names}


class UnrecordedCall:
    """One call that is not recorded."""

    def __init__(
        self,
        specimen: Specimen,
        call: Callable[..., Any],
        training: bool = False,
        padding: dict[str, int] | None = None,
        seed: int = 0,
        scenario: Scenario = "open",
    ) -> None:
        self.mode, self.error = Lenient(specimen.name).start(call), None
        self.results: list[Tensor] = []
        with specimen.in_mode(training), specimen.conditions(seed):
            tensors = as_tensors(case(specimen.sizes, scenario, padding or {}), wanted_by(call))
            try:
                with self.mode:
                    self.results = list(tensors_in(call(specimen.module, **tensors)))
            except Exception as error:
                self.error = as_seen(error)


class CoverageRun:
    """A masked call in each mode. `lines` are those that these calls and the constructor ran."""

    def __init__(self, specimen: Specimen, call: Callable[..., Any]) -> None:
        if specimen.has_made_tensors:  # the lines that made them would not run again
            specimen = Specimen(specimen.recipe, specimen.sizes)
        with Lines().noting() as self.lines:
            self.evaluation = UnrecordedCall(specimen, call, scenario="masked")
            self.training = UnrecordedCall(specimen, call, training=True, scenario="masked")
        self.lines.add(specimen.built_lines)


def _is_for_one_position(node: Node) -> bool:
    """Whether a value has no axis of positions, like the last logits that a model returns beside its cache."""
    return len(node.shape) == 2 or (len(node.shape) == 3 and node.shape[1] == 1)


class Pass:
    """One recorded call. If it raised, `error` is set and the tape holds what came before."""

    def __init__(self, specimen: Specimen, call: Callable[..., Any], inputs: dict[str, Array], seed: int) -> None:
        self.error: Exception | None = None
        self.inputs, self.tape = inputs, Tape(specimen.name)
        self.graph = Graph(self.tape, specimen.sizes, specimen.located)
        self.results: list[Node] = []
        self.module = specimen.module
        with specimen.conditions(seed):
            self.tensors = as_tensors(inputs, wanted_by(call))
            try:
                self.results = self.tape.record(call, specimen.module, **self.tensors).results
            except Exception as error:  # the user's code may raise anything
                self.error = as_seen(error)
        may_lack_a_return = isinstance(self.error, TypeError | AttributeError) if self.error else not self.results
        if may_lack_a_return:
            self.error = missing_return(self.tape.stack, self.error) or self.error

    @cached_property
    def output(self) -> Node:
        """Of all that the call returned, the value that the most work went into."""
        live = [node for node in self.results if node.roots and node.shape]
        if not any(map(self._may_be_the_output, live)):  # so take what its loss is computed from
            live = list(filter(None, map(self.graph.last_sequence, self.results))) or live
        if not live:
            raise Unreadable("it returned no tensor that is computed from its input")
        sequences = [node for node in live if self.graph.axes(node) or _is_for_one_position(node)] or live
        return max(sequences, key=lambda node: node.ancestry.bit_count())

    def _may_be_the_output(self, result: Node) -> bool:
        """Whether it follows every product that a returned loss follows. Returned attention weights do not."""
        losses = [node for node in self.results if node.roots and not node.shape]
        products = (node for node in self.graph.live if node.op in PRODUCTS and len(node.live_parents) > 1)
        return all(result.follows(product) for product in products if any(loss.follows(product) for loss in losses))

    @cached_property
    def sites(self) -> list[Site]:
        tables = [node for node in self.tape.nodes if node.op == "embedding" and not node.roots]
        for node in (n for n in self.tape.nodes if n.op == "softmax" and not n.roots and len(n.shape) > 2):
            if any(map(node.follows, tables)):
                raise Unreadable(f"the attention at {node.place.cited} runs on embeddings not made from its input")
        if self.graph.signal_starts:  # for tokens and vectors, `refuse_convolutions_that_do_not_leak` decides
            refuse_convolutions(self.graph)
        sites = find_sites(self.graph, self.results)
        refuse_pyramids(sites)
        return sites

    def padding(self) -> dict[str, int]:
        held = [member for *_, member in members(self.module)]
        return padding_of(self.tape, [module for module in (*held, self.module) if isinstance(module, nn.Module)])

    def place(self) -> Place:
        """The outermost line of the user's."""
        if code := getattr(self.module, "__code__", None):
            return Place(self.tape.name, code.co_filename, code.co_firstlineno)
        root = self.tape.stack.root
        call = next((call for node in self.tape.nodes for call in node.call.chain() if call.caller is root), None)
        if call is None or not any(node.place.file for node in self.tape.nodes):
            return root.made_at
        return Place(call.name, call.code.co_filename, call.code.co_firstlineno)
