"""Make up a config with just the fields that the code reads, as a namespace or a dict."""

from types import FunctionType

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.project_values import ProjectValues
from attnspec.bind.slot_options import Known, reconciled, slot_with_project_value
from attnspec.bind.slots import Slot, Template, parameters
from attnspec.bind.usage import Path, Step, follow, paths, written
from attnspec.loader import Absent


def config_with(read: list[Path], catalogue: Catalogue, project: ProjectValues, prefix: Path = ()) -> Template:
    """A config with the fields in `read`, or its nested section at `prefix`.

    Sizes are made small. Other fields keep their values from the program's own config that fits best.
    """
    configs = sorted(catalogue.configs(), key=lambda config: _count_missing(config[1], read))
    read = read + _read_by_methods(configs[0][1], read, catalogue) if configs else read
    steps, slots, methods = _steps_after(prefix, read), [], []
    for step in steps:
        path = (*prefix, step)
        known = _first_known(path, configs)
        if any(inner.by_key or names.meaning(inner.name) for inner in _steps_after(path, read)):  # a nested section
            whole = read + _keys_at(path, known.value)
            slots.append(Slot(step.name, [config_with(whole, catalogue, project, path)]))
        elif _is_method(known.value):
            methods.append(f"{step.name}={known.text}")
        elif step.name.isidentifier() and not step.name.startswith("__"):
            hint = "" if known.exists else catalogue.hint_for(step.name)
            slots.append(slot_with_project_value(step.name, known, project, hint))
    callee = f"type('Config', (SimpleNamespace,), dict({', '.join(methods)}))" if methods else "SimpleNamespace"
    return Template("dict" if any(step.by_key for step in steps) else callee, reconciled(slots))


def _count_missing(config: object, read: list[Path]) -> int:
    return sum(isinstance(follow(config, path), Absent) for path in read)


def _first_known(path: Path, configs: list[tuple[str, object]]) -> Known:
    values = (Known(follow(config, path), text + written(path)) for text, config in configs)
    return next((known for known in values if known.exists), Known())


def _keys_at(path: Path, value: object) -> list[Path]:
    keys = value if type(value) is dict else ()
    return [(*path, Step(key, by_key=True)) for key in keys if key.isidentifier()]


def _steps_after(prefix: Path, read: list[Path]) -> list[Step]:
    return list(dict.fromkeys(path[len(prefix)] for path in read if path[: len(prefix)] == prefix and path != prefix))


def _is_method(value: object) -> bool:
    is_function = isinstance(value, FunctionType) and [p.name for p in parameters(value)[:1]] == ["self"]
    return is_function or isinstance(value, property)


def _read_by_methods(config: object, read: list[Path], catalogue: Catalogue) -> list[Path]:
    """The fields that a config class reads of itself, if the model uses one of its methods or properties."""
    own = catalogue.definitions.get(id(config))
    return paths(own.trees, {"self"}) if own and any(_is_method(follow(config, path)) for path in read) else []
