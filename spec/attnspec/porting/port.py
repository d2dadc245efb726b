"""`attnspec.functions`: a port's plain functions and its kernel, made into parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnspec.paper.tolerance import PORTABLE, bound
from attnspec.porting.arrays import Answer, Arrays, Library
from attnspec.porting.cases import FORMULAS, Case, Draw, H, cases_of
from attnspec.porting.function import Function
from attnspec.porting.kernel import Kernel, attention_kernel, multi_head_kernel
from attnspec.porting.kernel_cases import MASKS, Support
from attnspec.result import Component, Options
from attnspec.subject import Offer, Place, Subject, joined

Plain = Callable[..., Any]


def _ask(arrays: Arrays, function: Plain, place: Place, name: str) -> dict[Case, Answer]:
    return {case: arrays.call(function, tuple(case.inputs.values()), place) for case in cases_of(name)}


@dataclass(frozen=True)
class Functions(Offer):
    given: dict[str, Plain]
    arrays: Arrays

    def subject(self, options: Options) -> Subject:
        arrays = replace(self.arrays, dtype=options.dtype or "float64", device=options.device)
        obstacle, tolerance = arrays.obstacle(), max(PORTABLE, bound(arrays.dtype))
        subject, port = Subject(), list[Function]()
        for name, function in self.given.items():
            place = Place.of(function, name)
            subject.components.append(Component(place.component, "function", not obstacle, obstacle, str(arrays)))
            if not obstacle:
                port.append(Function(place, name, partial(_ask, arrays, function, place, name), tolerance, port))
                subject.parts.append(("function", port[-1]))
                if options.dtype or options.device != "cpu":
                    subject.parts += [("kernel", part) for part in self._kernels(name, place, arrays)]
        return subject

    def _kernels(self, name: str, place: Place, arrays: Arrays) -> Iterator[Kernel]:
        function, options = self.given[name], Options(dtype=arrays.dtype, device=arrays.device)
        support = Support(masks=MASKS[1:])  # a plain function always gets a mask
        if name == "attention":
            yield attention_kernel(place, function, support, options, defer=True, arrays=arrays.library)
        if name == "multi_head":
            weights = Draw("kernel").weights()

            def module(x: Any, memory: Any, mask: Any) -> Any:
                return function(x, memory, memory, mask, arrays.given(weights), H)

            yield multi_head_kernel(place, module, weights, H, support, options, defer=True, arrays=arrays.library)


@dataclass(frozen=True)
class OfferedKernel(Offer):
    function: Plain
    support: Support
    arrays: Arrays

    def subject(self, options: Options) -> Subject:
        subject, place, dtypes = Subject(), Place.of(self.function, "kernel"), self.support.dtypes
        for dtype in [options.dtype] if options.dtype else dtypes or ["float32"]:
            typed = replace(options, dtype=dtype)
            part = attention_kernel(place, self.function, self.support, typed, arrays=self.arrays.library)
            obstacle = part.arrays.obstacle()
            if dtypes and dtype not in dtypes:
                obstacle = f"it takes only {', '.join(dtypes)}: give one of those as --dtype, or none"
            assumed = f"{part.arrays}; {self.support}"
            subject.components.append(Component(place.component, "kernel", not obstacle, obstacle, assumed))
            if not obstacle:
                subject.parts.append(("kernel", part))
        return subject


@dataclass(frozen=True)
class Several(Offer):
    offers: Sequence[Offer]

    def subject(self, options: Options) -> Subject:
        return joined(offer.subject(options) for offer in self.offers)


def functions(*, arrays: Library | None = None, supports: Support | None = None, **given: Plain) -> Offer:
    """Offer any of the paper's formulas as plain functions, with the weights handed in, or an attention kernel.

    They are attention(q, k, v, mask), multi_head(q, k, v, mask, weights, h), causal_mask(length),
    feed_forward(x, w_1, b_1, w_2, b_2), layer_norm(x, gain, bias), embedding(tokens, table), positions(x),
    encoder_layer(x, mask, weights, h), decoder_layer(x, memory, memory_mask, weights, h) and kernel(q, k, v, mask).
    Those of later models are rotary(x, positions, base), rotary_attention(q, k, v, mask, base),
    grouped_attention(q, k, v, mask), rms_norm(x, gain) and gated_feed_forward(x, w_gate, w_up, w_down).
    The kernel gets torch tensors, within what it `supports`, and the rest NumPy arrays, unless `arrays` says otherwise.
    docs/functions.md has the shapes.
    """
    names = [*FORMULAS, "kernel"]
    if not given or not given.keys() <= set(names):
        raise TypeError(f"functions() takes some of {', '.join(names)}; it got {', '.join(given) or 'none'}")
    for name, function in given.items():
        if not callable(function):
            raise TypeError(f"{name} is {type(function).__name__}, but should be a function")
    kernel = given.pop("kernel", None)
    if supports is not None and not (kernel and isinstance(supports, Support)):
        raise TypeError("supports should be an attnspec.porting.Support, and describes the function given as kernel")
    offers: list[Offer] = [Functions(given, Arrays(arrays or "numpy"))]
    if kernel:
        offers.append(OfferedKernel(kernel, supports or Support(), Arrays(arrays or "torch")))
    return Several(offers)
