"""The globals that a definition's code reads: which of them to set while it runs, and the sizes that they fix.

A width among them is never changed: other constants may have been worked out from it by hand.
"""

import ast
import re
from dataclasses import dataclass, field
from types import ModuleType

from torch import Tensor

from attnspec.bind import names
from attnspec.bind.catalogue import Definition, trees_of
from attnspec.bind.configs import config_with
from attnspec.bind.slot_options import OPTIONS, VOCABULARY, WIDTHS, is_number
from attnspec.bind.traits import has_side_effects
from attnspec.bind.usage import NOT_THERE, Path, follow, paths, written
from attnspec.loader import Absent
from attnspec.paper.cases import Sizes

_FEWEST_WORDS = 4  # a smaller vocabulary was counted from a corpus that is not there
_SHRINK_ABOVE = {"N": Sizes.N, "vocab": 1000, "max_len": 512}
# A global with one of these meanings is None only until a script sets it. In a config, None may be intended.
_SET_BY_A_SCRIPT = ("d_model", "h", "N", "hidden", "d_ff", "classes", "batch")
_SET_BY_A_LAUNCHER = r"environ|getenv|\bdist(ributed)?\.|world_size|get_rank"


@dataclass
class GlobalValues:
    """What the globals say of the sizes, and which globals to override.

    An override is the text of a tuple: a module or config, a name in it, and the value that it is to have.
    """

    values: dict[str, object] = field(default_factory=dict)  # the numbers among them
    needed: list[str] = field(default_factory=list)  # overrides for what the loader could not give a value
    helpful: list[str] = field(default_factory=list)  # overrides that make the model small, and its dropout visible
    lengths: list[str] = field(default_factory=list)  # overrides for a length that the code may have fixed
    data_stand_ins: list[str] = field(default_factory=list)  # overrides for helpers that read data, used if they fail
    needs_launcher: bool = False  # it reads what a script may set first: the environment, or a global that is None
    literals: set[int] = field(default_factory=set)  # the whole numbers in its code and its global tensors' shapes

    @property
    def overrides(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.needed + self.helpful))

    def fixed_sizes(self) -> Sizes | None:
        """Sizes that agree with the widths that the code, or the user, has fixed."""
        fixed: dict[str | None, int] = {}
        for name, value in sorted(self.values.items(), key=lambda item: not names.is_surely_d_model(item[0])):
            meaning = names.meaning(name)
            vague = meaning == "d_model" and not names.is_surely_d_model(name) and not names.is_a_dimension(name)
            if isinstance(value, int) and is_number(value) and value > 0 and not vague:
                fixed.setdefault(meaning, value)
        if "hidden" in fixed:
            fixed.setdefault("d_ff" if "d_model" in fixed else "d_model", fixed["hidden"])
        if fixed.keys().isdisjoint(WIDTHS):
            return None
        if "d_model" in fixed and "d_k" in fixed:
            fixed.setdefault("h", max(fixed["d_model"] // fixed["d_k"], 1))
        h = fixed.get("h") or next(h for h in (Sizes.h, 2, 3, 1) if fixed.get("d_model", 0) % h == 0)
        d_model = fixed.get("d_model", h * fixed.get("d_k", Sizes.d_k))
        d_k = fixed.get("d_k", max(d_model // h, 1))
        return Sizes(d_model=d_model, h=h, d_k=d_k, d_v=fixed.get("d_v", d_k), d_ff=fixed.get("d_ff", Sizes.d_ff))

    def add_reader(self, reader: Definition, used: list[Definition]) -> None:
        """Note the numbers in one definition's code, and each global that it reads."""
        catalogue = reader.catalogue
        self.needs_launcher |= bool(re.search(_SET_BY_A_LAUNCHER, reader.source))
        signatures = " ".join(ast.unparse(tree.args) for tree in reader.trees)
        self.literals |= set(map(int, re.findall(r"\b\d+\b", f"{reader.source} {signatures}")))
        for scope, name in reader.globals:
            alias, value = catalogue.alias_of(scope), scope.get(name)
            is_a_library = isinstance(value, ModuleType) and value not in catalogue.modules
            if alias and name in scope and not is_a_library:
                self._add_global(alias, name, value, reader, used)

    def _add_global(self, alias: str, name: str, value: object, reader: Definition, used: list[Definition]) -> None:
        """Note one global that `reader` reads. `used` is all the code that may run."""
        read, catalogue = paths(reader.trees, {name}), reader.catalogue
        as_vocabulary = f"({alias}, {name!r}, {VOCABULARY})"
        if _is_a_vocabulary(name, value, read, reader):
            (self.needed if isinstance(value, Absent) else self.helpful).append(as_vocabulary)
        elif isinstance(value, Absent) and value.package and read:
            pass  # a missing package is not a size, even under a name like one: `import lightning as L`
        elif isinstance(value, Absent) and any(names.meaning(path[-1].name) for path in read):
            everywhere = paths(trees_of(used), {name})
            self.needed.append(f"({alias}, {name!r}, {config_with(everywhere, catalogue, {}).text({})})")
        else:
            if reader.is_module and (helper := catalogue.definitions.get(id(value))) and has_side_effects(helper):
                self.data_stand_ins.append(as_vocabulary)
            self._add_value(alias, name, value)
            for path in read:
                inner = follow(value, path)
                if inner is not NOT_THERE and not isinstance(follow(value, path[:-1]), Absent):
                    self._add_value(f"{alias}.{name}{written(path[:-1])}", path[-1].name, inner)

    def _add_value(self, holder: str, name: str, value: object) -> None:
        meaning = names.meaning(name)
        self.needs_launcher |= value is None
        if isinstance(value, Tensor):
            self.literals |= set(value.shape)
        elif is_number(value):
            self.values.setdefault(name, value)
        if not meaning:
            return
        override = f"({holder}, {name!r}, {OPTIONS[meaning][0]})"
        if isinstance(value, Absent) and not re.match("[A-Z][a-z]", name):  # with such a name it would be a class
            self.needed.append(f"({holder}, {name!r}, {VOCABULARY})" if meaning == "vocab" else override)
        elif value is None and (meaning in ("vocab", "max_len") or (meaning in _SET_BY_A_SCRIPT and "." not in holder)):
            self.needed.append(override)  # a training script counts these, or sets them before it builds the model
        elif isinstance(value, int | float) and is_number(value):
            if meaning == "max_len":
                self.lengths.append(override)
            uncounted = meaning == "vocab" and value < _FEWEST_WORDS
            if meaning in ("dropout", "batch") or uncounted or value > _SHRINK_ABOVE.get(meaning, value):
                self.helpful.append(override)


def _is_a_vocabulary(name: str, value: object, read: list[Path], reader: Definition) -> bool:
    """Whether a global is a vocabulary, or makes one, from text or files that a check does not read."""
    if names.is_a_tokenizer(name):
        return True
    if not isinstance(value, Absent):
        return names.meaning(name) == "vocab" and id(type(value)) in reader.catalogue.definitions
    only_its_size = bool(read) and all(names.meaning(path[-1].name) in ("vocab", "padding") for path in read)
    return names.meaning(name) == "vocab" or only_its_size or f"len({name}" in reader.source


def global_values(definition: Definition, *parts: Definition) -> GlobalValues:
    found = GlobalValues()
    reach = dict.fromkeys(other for each in (definition, *parts) for other in each.reach)
    used = [d for d in reach if d.is_class or d is definition or not names.is_a_script(d.name)]
    for reader in used:
        found.add_reader(reader, used)
    pads = [value for name, value in found.values.items() if names.meaning(name) == "padding"]
    if any(pad not in range(Sizes.vocab) for pad in pads):  # a small vocabulary would not hold it
        found.helpful = [override for override in found.helpful if "s.vocab" not in override]
    return found
