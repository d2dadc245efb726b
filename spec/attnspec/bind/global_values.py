"""The globals that a definition's code reads, and the sizes that they fix.

A width among them is never changed: other constants may have been worked out from it by hand.
"""

import ast
import re
from dataclasses import dataclass, field, replace
from types import ModuleType

from torch import Tensor

from attnspec.bind import names
from attnspec.bind.catalogue import Definition
from attnspec.bind.constructors import namespace
from attnspec.bind.slot_options import OPTIONS, VOCABULARY, WIDTHS, is_number
from attnspec.bind.traits import does_work
from attnspec.bind.usage import NOT_THERE, Path, follow, paths, written
from attnspec.loader import Absent
from attnspec.paper.cases import Sizes

_FEWEST_WORDS = 4
_LARGE = {"N": Sizes.N, "vocab": 1000, "max_len": 512}


def own_sizes(values: dict[str, object]) -> Sizes | None:
    """Sizes that agree with the widths that the code, or the user, has fixed."""
    fixed: dict[str, int] = {}
    for name, value in sorted(values.items(), key=lambda item: not names.is_surely_d_model(item[0])):
        vague = names.setting(name) == "d_model" and not names.is_surely_d_model(name) and "dim" not in name.lower()
        if isinstance(value, int) and is_number(value) and value > 0 and not vague:
            fixed.setdefault(names.setting(name) or "", value)
    if "hidden" in fixed:
        fixed.setdefault("d_ff" if "d_model" in fixed else "d_model", fixed["hidden"])
    if fixed.keys().isdisjoint(WIDTHS):
        return None
    usual = Sizes()
    divides = next(h for h in (usual.h, 2, 3, 1) if fixed.get("d_model", 0) % h == 0)
    h = fixed.get("h") or (max(fixed["d_model"] // fixed["d_k"], 1) if {"d_model", "d_k"} <= fixed.keys() else divides)
    d_model = fixed.get("d_model", h * fixed.get("d_k", usual.d_k))
    d_k = fixed.get("d_k", max(d_model // h, 1))
    return replace(usual, d_model=d_model, h=h, d_k=d_k, d_v=fixed.get("d_v", d_k), d_ff=fixed.get("d_ff", usual.d_ff))


@dataclass
class GlobalValues:
    values: dict[str, object] = field(default_factory=dict)
    needed: list[str] = field(default_factory=list)  # settings for what the loader could not give a value
    helpful: list[str] = field(default_factory=list)  # settings that make it small, and its dropout visible
    lengths: list[str] = field(default_factory=list)  # settings for a length that the code may have fixed
    readers: list[str] = field(default_factory=list)  # settings for its helpers that read data, should that fail
    unset: bool = False  # it reads what a launcher may set first: the environment, or a global that is None
    typed: set[int] = field(default_factory=set)  # the whole numbers in its code, and the sides of its global tensors

    @property
    def settings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.needed + self.helpful))

    def consider(self, holder: str, name: str, value: object) -> None:
        role = names.setting(name)
        self.unset |= value is None
        stand_in = role and OPTIONS[role][role == "vocab" and isinstance(value, Absent)]
        setting = role and f"({holder}, {name!r}, {stand_in})"
        absent = isinstance(value, Absent) and not re.match("[A-Z][a-z]", name)  # and is no class
        if setting and (absent or (value is None and role in ("vocab", "max_len"))):  # a training script counts these
            self.needed.append(setting)
        elif isinstance(value, Tensor):
            self.typed |= set(value.shape)
        elif isinstance(value, int | float) and is_number(value):
            self.values.setdefault(name, value)
            self.lengths += [setting] if setting and role == "max_len" else []
            uncounted = role == "vocab" and value < _FEWEST_WORDS  # the corpus is not there
            if setting and (role in ("dropout", "batch") or uncounted or value > _LARGE.get(role or "", value)):
                self.helpful.append(setting)


def _stands_for_words(name: str, value: object, read: list[Path], user: Definition) -> bool:
    """Whether a global is a vocabulary, or makes one, from text or files that a check does not read."""
    if re.search(r"(?i)tokeni[sz]er(fast)?$|^(tiktoken|spm|sentencepiece)$", name):
        return True
    if not isinstance(value, Absent):
        return names.setting(name) == "vocab" and id(type(value)) in user.catalogue.definitions
    only_its_size = bool(read) and all(names.setting(path[-1][1]) in ("vocab", "padding") for path in read)
    return names.setting(name) == "vocab" or only_its_size or f"len({name}" in user.source


def global_values(definition: Definition, *parts: Definition) -> GlobalValues:
    catalogue, found = definition.catalogue, GlobalValues()
    reach = dict.fromkeys(other for each in (definition, *parts) for other in each.reach)
    used = [d for d in reach if d.is_class or d is definition or not re.search("train|main|eval", d.name)]
    for other in used:
        found.unset |= bool(re.search(r"environ|getenv|\bdist(ributed)?\.|world_size|get_rank", other.source))
        signatures = " ".join(ast.unparse(tree.args) for tree in other.trees)
        found.typed |= set(map(int, re.findall(r"\b\d+\b", f"{other.source} {signatures}")))
        for scope, name in other.globals:
            alias, value = catalogue.alias_of(scope), scope.get(name)
            if alias is None or name not in scope or (isinstance(value, ModuleType) and value not in catalogue.modules):
                continue
            read = paths(other.trees, {name})
            if _stands_for_words(name, value, read, other):
                (found.needed if isinstance(value, Absent) else found.helpful).append(
                    f"({alias}, {name!r}, {VOCABULARY})"
                )
                continue
            if isinstance(value, Absent) and any(names.setting(path[-1][1]) for path in read) and not value.package:
                everywhere = paths([tree for d in used for tree in d.trees], {name})
                found.needed.append(f"({alias}, {name!r}, {namespace(catalogue, everywhere).text({})})")
                continue
            if isinstance(value, Absent) and value.package and read:
                continue  # a package under a short name, as L for lightning, is no size
            if other.is_module and (helper := catalogue.definitions.get(id(value))) and does_work(helper):
                found.readers.append(f"({alias}, {name!r}, {VOCABULARY})")
            found.consider(alias, name, value)
            for path in read:
                inner = follow(value, path)
                if inner is not NOT_THERE and not isinstance(follow(value, path[:-1]), Absent):
                    found.consider(f"{alias}.{name}{written(path[:-1])}", path[-1][1], inner)
    pads = [value for name, value in found.values.items() if names.setting(name) == "padding"]
    if any(pad not in range(Sizes.vocab) for pad in pads):
        found.helpful = [setting for setting in found.helpful if "s.vocab" not in setting]
    return found
