"""Evidence that an attention's departure from the paper is meant. Each piece completes "it is meant, since …"."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property

from attnspec.observe.construction import Construction
from attnspec.observe.sites import Site
from attnspec.parts.attention import Attention
from attnspec.trace.flow import call_of
from attnspec.trace.settings import Setting, setting_that_runs, settings_behind
from attnspec.trace.syntax import Written, everything_in, written_at
from attnspec.trace.tape import Node


class Intent:
    def __init__(self, attention: Attention, site: Site, construction: Callable[[], Construction]) -> None:
        self.attention, self.site, self.construction = attention, site, construction

    def of_scale(self, scalings: list[Node]) -> str | None:
        """Evidence that the scale is meant. `scalings` are the constant factors on the way to the softmax."""
        steps = [*scalings, *self.site.products]  # a product may take a factor too
        return self.of_factor(steps) or self._switched_off() or self._made_up_for_by_weights()

    def of_factor(self, scalings: list[Node]) -> str | None:
        factors = (factor for node in scalings for factor in _factors(node))
        settings = (setting for factor in factors for setting in self._settings(factor))
        return next((f"`{name}` sets it" for name, value in settings if self._shows_intent(value)), None)

    def of_shared_map(self) -> str | None:
        """Evidence that Q and K share a map on purpose: a flag decides whether Q's or K's line runs, but not V's."""
        q, k, v = (setting_that_runs(projection.places.map) for projection in self.attention.projections)
        return next((f"`{flag}` chooses it" for flag in (q, k) if flag and flag != v), None)

    def _settings(self, expression: Written) -> Iterator[Setting]:
        return settings_behind(expression, [*self.construction().calls, *self.site.graph.tape.stack.calls])

    @cached_property
    def _sizes(self) -> set[int]:
        s = self.attention.sizes
        numbers = (*astuple(s), *astuple(self.site.graph.sizes), s.h * s.d_k, s.h * s.d_v)
        return {number for number in numbers if isinstance(number, int)}

    def _shows_intent(self, value: object) -> bool:
        """Whether a setting's value shows that the factor is meant.

        A size does not, since the wrong size is the usual mistake. Nor does a factor of 1 beside a wrong factor.
        """
        if isinstance(value, float):
            return value != 0 and (value != 1 or self.attention.scoring.is_unscaled)
        return type(value) is int and value > 0 and value not in self._sizes

    def _switched_off(self) -> str | None:
        """The flag, if any, that skips a branch of the attention's class in which a square root is taken."""
        if not (product := written_at(self.site.products[0].place)):
            return None
        for choice in (each for each in everything_in(product.file) if each.around[:1] == product.around[:1]):
            if (flag := self._flag_that_skips_a_root(choice)) and product.node not in ast.walk(choice.node):
                return f"`{flag.name}={flag.value}` turns the paper's scale off"
        return None

    def _flag_that_skips_a_root(self, choice: Written) -> Setting | None:
        node = choice.node
        if not isinstance(node, ast.If | ast.IfExp):
            return None
        test, if_true, if_false = node.test, _takes_a_root(node.body), _takes_a_root(node.orelse)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, if_true, if_false = test.operand, if_false, if_true
        if if_true == if_false or not isinstance(test, ast.Name | ast.Attribute | ast.Subscript):
            return None
        return next((flag for flag in self._settings(choice.at(test)) if flag.value is if_false), None)

    def _made_up_for_by_weights(self) -> str | None:
        """Evidence that W^Q and W^K start so much smaller or larger than W^V that the scores have the paper's size."""
        a, site = self.attention, self.site
        excess = a.scoring.factor**2 * a.sizes.d_k  # the scores' variance, over the paper's
        if 1 / 4 < excess < 4 or not (weights := self.construction().first_weights(site.graph.tape)):
            return None
        rows = site.read(weights | site.random_sources(), *site.rows)
        q, k, v = (float(x.var()) / (p.gain or 1) ** 2 for x, p in zip(rows, a.projections, strict=True))
        if not v or not 1 / 1.8 < excess * q * k / v**2 < 1.8:
            return None
        return f"its initialisation makes up for it: the scores start with a variance of {excess * q * k:.2g}"


def _factors(scaling: Node) -> list[Written]:
    """The expressions that a step's constant factor may come from."""
    if not (step := written_at(scaling.place)):
        return []
    match step.node:
        case ast.BinOp(left, ast.Mult() | ast.Div(), right):
            return [step.at(left), step.at(right)]
        case ast.AugAssign(_, ast.Mult() | ast.Div(), value):
            return [step.at(value)]
        case ast.Call(_, arguments) if call_of("mul", "mul_", "div", "div_")(step.node):
            return list(map(step.at, arguments))
        case ast.Call(_, _, keywords):
            return [step.at(keyword.value) for keyword in keywords if keyword.arg in ("scale", "alpha")]
    return []


def _takes_a_root(branch: list[ast.stmt] | ast.expr) -> bool:
    values = [branch] if isinstance(branch, ast.expr) else [s for s in branch if not isinstance(s, ast.Expr)]
    return any(_is_a_root(node) for value in values for node in ast.walk(value))


def _is_a_root(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return ast.unparse(node.right) in ("0.5", "-0.5")
    return call_of("sqrt", "rsqrt")(node)
