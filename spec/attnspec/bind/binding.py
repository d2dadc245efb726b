"""A binding as the text of an adapter. `attnspec check` runs this very text, and `attnspec bind` prints it."""

import re
from dataclasses import asdict, dataclass, field
from itertools import chain, count

from attnspec.bind.calls import Plan
from attnspec.bind.masks import Masks
from attnspec.bind.names import words
from attnspec.bind.search import Search
from attnspec.bind.slot_options import with_numbers
from attnspec.bind.slots import Evidence, Picks
from attnspec.bind.trials import Guess
from attnspec.paper.cases import Sizes

_IMPORTS = {
    "copy": "import copy",
    "SimpleNamespace": "from types import SimpleNamespace",
    "torch": "import torch",
    "attnspec": "import attnspec",
}
_MODULE_PREFIX = r"(?<![\w.])(?!torch|attnspec|copy)[a-z_]\w*\.(?=[A-Za-z_])"  # the `model.` in `model.Encoder`
_ON_BY_DEFAULT = ("masks", "positions", "w_o", "trains")  # the decorator's options that are true unless given


@dataclass
class Binding:
    """One way to build and call a component, with what was assumed in order to find it."""

    guess: Guess
    decorator: str = "component"
    options: dict[str, object] = field(default_factory=dict)  # for the decorator
    remarks: list[str] = field(default_factory=list)  # what was assumed, in words
    polarities: set[bool] = field(default_factory=set)  # for each of its masks, whether True keeps a key
    stops_at: object = None  # for a crash, the file, the line and the type of the error
    trained: str | None = None  # an expression for the model with its own weights, if the target has any
    # How it was made, for a binding that can be varied: see `choices`.
    plan: Plan | None = None
    picks: Picks = field(default_factory=dict)
    masks: Masks | None = None
    search: Search | None = None
    evidence: dict[str, Evidence] = field(default_factory=dict)  # why a choice is no guess, by its name

    @property
    def assumed(self) -> str:
        """How it is built and called, for a report: with the sizes as numbers, and without the modules' names."""
        build = re.sub(_MODULE_PREFIX, "", with_numbers(self.guess.build, self.guess.sizes))
        call = re.sub(r"^torch\.as_tensor\((.*).$", r"\1", "; ".join(self.guess.body).replace("return ", ""))
        how = f"{build}, called as {call}" if "(" in build else call.replace("module(", f"{build}(")
        return "; ".join([how, *dict.fromkeys(self.remarks)])

    def text(self, function: str) -> str:
        guess = self.guess
        arguments = [f"lambda s: {guess.build}", f"name={guess.name!r}"]
        if sizes := [f"{key}={value}" for key, value in asdict(guess.sizes).items() if value != getattr(Sizes, key)]:
            arguments.append(f"sizes=attnspec.Sizes({', '.join(sizes)})")
        if guess.overrides:
            arguments.append(f"settings=lambda s: [{', '.join(guess.overrides)}]")
        if self.trained:
            arguments.append(f"trained=lambda: {self.trained}")
        arguments += [
            f"{key}={value!r}" for key, value in self.options.items() if bool(value) != (key in _ON_BY_DEFAULT)
        ]
        inside = ", ".join(arguments)
        inside = inside if len(inside) < 95 else "".join(f"\n    {argument}," for argument in arguments) + "\n"
        remark = f"# {'; '.join(dict.fromkeys(self.remarks))}\n" if self.remarks else ""
        return f"{remark}@attnspec.{self.decorator}({inside})\n{guess.function(function)}"


@dataclass
class Unbound:
    """A definition that cannot be checked, with the reason to tell the user."""

    name: str
    reason: str
    crashes: list[Binding] = field(default_factory=list)  # the first and the best guess, as calls that crash
    assumed = None

    def text(self, function: str) -> str:
        return f"{function} = attnspec.unchecked({self.name!r}, {self.reason!r})"


def named(bindings: list[Binding | Unbound]) -> dict[str, Binding | Unbound]:
    """The bindings by the names of their functions in the adapter. No two have the same name."""
    found: dict[str, Binding | Unbound] = {}
    for binding in bindings:
        component = binding.name if isinstance(binding, Unbound) else binding.guess.name
        stem = "check_" + re.sub(r"\W", "_", words(component))
        numbered = chain([stem], (f"{stem}_{number}" for number in count(2)))
        found[next(name for name in numbered if name not in found)] = binding
    return found


def adapter_file(bindings: list[Binding | Unbound], paths: dict[str, str]) -> str:
    body = "\n\n\n".join(binding.text(name) for name, binding in named(bindings).items())
    imports = [line for name, line in _IMPORTS.items() if name == "attnspec" or re.search(rf"\b{name}[.(]", body)]
    loads = [
        f"{alias} = attnspec.load({path!r})" for alias, path in paths.items() if re.search(rf"\b{alias}[.,]", body)
    ]
    return "\n".join(imports) + "\n\n" + "\n".join(loads) + f"\n\n\n{body}\n"
