"""A binding as the text of an adapter. `attnspec check` runs this very text, and `attnspec bind` prints it."""

import re
from dataclasses import asdict, dataclass, field

from attnspec.bind.calls import Plan
from attnspec.bind.names import words
from attnspec.bind.slots import Choice
from attnspec.bind.trials import Guess
from attnspec.paper.cases import Sizes

IMPORTS = {
    "copy": "import copy",
    "SimpleNamespace": "from types import SimpleNamespace",
    "torch": "import torch",
    "attnspec": "import attnspec",
}


@dataclass
class Binding:
    guess: Guess
    decorator: str = "component"
    options: dict[str, object] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    keeps: set[bool] = field(default_factory=set)  # for each of its masks, whether True keeps a key
    stops_at: object = None  # for a crash, the line and the kind of error
    plan: Plan | None = None  # of its call, where that is worth varying
    choice: Choice = field(default_factory=dict)  # of its constructor

    @property
    def assumed(self) -> str:
        guess = self.guess
        build = re.sub(r"\bs\.(\w+)", lambda match: str(getattr(guess.sizes, match[1])), guess.build)
        build = re.sub(r"(?<![\w.])(?!torch|attnspec|copy)[a-z_]\w*\.(?=[A-Za-z_])", "", build)
        call = "; ".join(guess.body).replace("return ", "")
        call = call[len("torch.as_tensor(") : -1] if call.startswith("torch.as_tensor(") else call
        how = f"{build}, called as {call}" if "(" in build else call.replace("module(", f"{build}(")
        return "; ".join([how, *dict.fromkeys(self.remarks)])

    def text(self, function: str) -> str:
        guess = self.guess
        arguments = [f"lambda s: {guess.build}", f"name={guess.name!r}"]
        if sizes := [f"{key}={value}" for key, value in asdict(guess.sizes).items() if value != getattr(Sizes, key)]:
            arguments.append(f"sizes=attnspec.Sizes({', '.join(sizes)})")
        if guess.settings:
            arguments.append(f"settings=lambda s: [{', '.join(guess.settings)}]")
        arguments += [
            f"{key}={value!r}"
            for key, value in self.options.items()
            if bool(value) != (key in ("masks", "positions", "trains"))
        ]
        inside = ", ".join(arguments)
        inside = inside if len(inside) < 95 else "".join(f"\n    {argument}," for argument in arguments) + "\n"
        remark = f"# {'; '.join(dict.fromkeys(self.remarks))}\n" if self.remarks else ""
        return f"{remark}@attnspec.{self.decorator}({inside})\n{guess.function(function)}"


@dataclass
class Unbound:
    name: str
    reason: str
    crashes: list[Binding] = field(default_factory=list)  # the first guess and the best, if they raised
    assumed = None

    def text(self, function: str) -> str:
        return f"{function} = attnspec.unchecked({self.name!r}, {self.reason!r})"


@dataclass
class Remark:
    """Something for the report to note, which changes no verdict."""

    text: str


def named(bindings: list[Binding | Unbound]) -> dict[str, Binding | Unbound]:
    """Each under a name that no module of the adapter has."""
    found: dict[str, Binding | Unbound] = {}
    for binding in bindings:
        stem = "check_" + re.sub(
            r"\W", "_", words(binding.name if isinstance(binding, Unbound) else binding.guess.name)
        )
        found[next(name for n in range(1, len(bindings) + 2) if (name := stem + f"_{n}" * (n > 1)) not in found)] = (
            binding
        )
    return found


def adapter_file(bindings: list[Binding | Unbound], paths: dict[str, str]) -> str:
    body = "\n\n\n".join(binding.text(name) for name, binding in named(bindings).items())
    imports = [line for name, line in IMPORTS.items() if name == "attnspec" or re.search(rf"\b{name}[.(]", body)]
    loads = [
        f"{alias} = attnspec.load({path!r})" for alias, path in paths.items() if re.search(rf"\b{alias}[.,]", body)
    ]
    return "\n".join(imports) + "\n\n" + "\n".join(loads) + f"\n\n\n{body}\n"
