"""Errors that the code would raise whatever a caller passed. In doubt, an error comes from a guess."""

import ast
import linecache
import re
from difflib import get_close_matches
from types import BuiltinFunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.empty_buffers import uses_an_empty_buffer
from attnspec.bind.failed_steps import (
    FailedStep,
    operands,
    steps_of,
    users_step,
)
from attnspec.bind.search import Search
from attnspec.bind.trials import Trial
from attnspec.bind.usage import label
from attnspec.loader import Absent
from attnspec.observe.miscalls import is_miscounted_result, is_projected_mask
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import TOKENS
from attnspec.subject import Place
from attnspec.trace.errors import is_obstacle, is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import is_dense
from attnspec.trace.syntax import parsed

_REGISTERING_METHODS = {
    method.__code__
    for method in (nn.Module.add_module, nn.Module.register_buffer, nn.Module.register_parameter, nn.Module.__setattr__)
}
_NEVER_GUESSED = (torch.Size, MethodType, BuiltinFunctionType, ModuleType)  # no guess makes an object of these types


def raises_on_any_arguments(search: Search, trial: Trial, catalogue: Catalogue) -> bool | None:
    """Whether the code would raise this error whatever a caller passed. None if the kind of error does not tell."""
    error, step = trial.error, users_step(trial.error)
    if not error or not step or is_obstacle(error) or is_refusal(error) or _uses_a_later_cell(error):
        return False
    if (verdict := _by_kind_of_error(search, trial, error, step, catalogue)) is not None:
        return verdict
    if any(isinstance(value, Absent) for value in operands(error)):  # a name that the loader left without a value
        return False
    return _misuses_a_value(search, trial, error, step, catalogue) or None


def _by_kind_of_error(
    search: Search, trial: Trial, error: BaseException, step: FailedStep, catalogue: Catalogue
) -> bool | None:
    """`raises_on_any_arguments` for an error whose kind decides it, and None for any other.

    Those are a missing name or attribute, an empty buffer, a wrong call, and a value that torch refuses to register.
    """
    last = steps_of(error)[-1]
    if isinstance(error, UnboundLocalError):
        return step.reads_before_any_assignment or None
    if uses_an_empty_buffer(error, catalogue):
        return True
    if isinstance(error, NameError):
        return uses_an_unknown_name(error)
    if last.frame.f_code in _REGISTERING_METHODS:
        return not isinstance(error, TypeError) or _registers_its_own_value(search, last)
    if isinstance(error, AttributeError):
        return uses_an_unknown_name(error) or _lacks_an_attribute(search, trial, error, catalogue)
    if isinstance(error, TypeError) and _misuses_super(last):
        return True
    lacks_forward = last.frame.f_code is nn.Module.forward.__code__
    is_miscalled = isinstance(error, TypeError) and _is_miscalled(step, last)
    if lacks_forward or isinstance(error, RecursionError) or is_miscalled:
        return not has_guessed_objects(search)
    return None


def uses_an_unknown_name(error: BaseException) -> bool:
    """Whether it reads a variable that is defined nowhere, or a name that a package or an array does not have."""
    step = users_step(error)
    if not step or is_obstacle(error):
        return False
    match error, step.node:
        case UnboundLocalError(), _:
            return False
        case NameError(), _:
            return "import *" not in "".join(linecache.getlines(step.frame.f_code.co_filename))
        case AttributeError(obj=np.ndarray(), name=str(name)), _:  # we never pass a NumPy array, so the code made it
            return not hasattr(Tensor, name)
        case AttributeError(), ast.Attribute(base):
            return isinstance(step.value(base), ModuleType)
    return False


def _uses_a_later_cell(error: BaseException) -> bool:
    """Whether a notebook's cell was written for a definition that a later cell replaces."""
    for step in steps_of(error):
        file, line = step.frame.f_code.co_filename, step.frame.f_code.co_firstlineno
        if file.endswith(".ipynb") and step.node:
            definitions = [each for each in parsed(file).body if isinstance(each, ast.ClassDef | ast.FunctionDef)]
            # The loader marks a replaced class with an underscore.
            earlier = {each.name.removesuffix("_") for each in definitions if (each.end_lineno or 0) < line}
            later = {each.name for each in definitions if each.lineno > line}
            if earlier & later & {node.id for node in ast.walk(step.node) if isinstance(node, ast.Name)}:
                return True
    return False


def has_guessed_objects(search: Search) -> bool:
    """Whether the constructor is passed a part, a table or a loss that was guessed."""
    return search.has_meaning("part", "table", "loss")


def _registers_its_own_value(search: Search, last: FailedStep) -> bool:
    """Whether the value that torch refused as a module, buffer or parameter cannot be one of our guesses."""
    _, _, value = (last.frame.f_locals[name] for name in last.frame.f_code.co_varnames[:3])
    passes_a_guessed_value = any(slot.meaning in ("activation", "unknown") and slot.text({}) for slot in search.slots)
    return not (isinstance(value, int | float | str | Absent) or passes_a_guessed_value or has_guessed_objects(search))


def _misuses_super(last: FailedStep) -> bool:
    """Whether the step is `super.__init__()`, `super(Other, self)`, or `nn.Module.__init__` with arguments."""
    match last.node:
        case ast.Call(ast.Name("super") | ast.Attribute(ast.Name("super"))):
            return True
    return last.frame.f_code is nn.Module.__init__.__code__


def _is_miscalled(step: FailedStep, last: FailedStep) -> bool:
    """Whether the code calls a function with arguments that do not fit it.

    Calls that hand on `*args` do not count, since those may be our guesses. Nor do a tensor's methods: we may have
    passed a tensor for a text.
    """
    match step.node:
        case ast.Call(ast.Attribute(receiver)) if isinstance(step.value(receiver), Tensor):
            return False
    nodes = ast.walk(step.node or ast.Pass())
    has_starred_arguments = any(isinstance(n, ast.Starred) or (isinstance(n, ast.keyword) and not n.arg) for n in nodes)
    return not has_starred_arguments and last.has_wrong_arguments


def _lacks_an_attribute(search: Search, trial: Trial, error: AttributeError, catalogue: Catalogue) -> bool:
    """Whether the attribute would be missing whatever a caller passed."""
    owner, place, guessed = error.obj, raised_at(error, ""), has_guessed_objects(search)
    if isinstance(owner, ModuleType):
        return True
    if isinstance(owner, Tensor) and _is_from_our_call(owner, trial) and not _is_misspelt(error.name or ""):
        return False  # the code may want a record, a dict or a list where it was given a tensor
    if isinstance(owner, Tensor | tuple | list):
        is_a_typo = isinstance(owner, Tensor) and not _is_from_our_call(owner, trial) and _is_misspelt(error.name or "")
        return (trial.progress > 0 or is_a_typo) and not guessed
    is_own_object = type(owner).__name__ == place.component or (isinstance(owner, nn.Module) and not guessed)
    return is_own_object and not _may_be_set(type(owner), error.name or "", place, catalogue)


def _is_misspelt(attribute: str) -> bool:
    """Whether it is nearly the name of a tensor's method, and not that of a container's."""
    is_of_a_container = any(hasattr(kind, attribute) for kind in (dict, list, str))
    return not is_of_a_container and bool(get_close_matches(attribute, dir(Tensor), 1, 0.8))


def _is_from_our_call(tensor: Tensor, trial: Trial) -> bool:
    """Whether the adapter's call made this tensor, and not the user's code."""
    return trial.run is not None and any(not node.call.caller for node in trial.run.tape.known(tensor))


def _may_be_set(owner: type, attribute: str, place: Place, catalogue: Catalogue) -> bool:
    """Whether its class, a relative or any caller sets the attribute, so that another use of it might have."""
    if id(owner) not in catalogue.definitions:
        return True
    classes = (d for d in catalogue.definitions.values() if d.is_class)
    family = (d for d in classes if issubclass(d.value, owner) or issubclass(owner, d.value))
    if any(_may_set(relative, attribute) for relative in family):
        return True
    texts = ["".join(linecache.getlines(place.file or ""))]
    if neighbours := catalogue.program.neighbours:
        texts += [source.text for source in neighbours.sources(mentioning=attribute)]
    name = re.escape(attribute)
    return any(re.search(rf"(?<!\bself)\.{name}\s*=[^=]|['\"]{name}['\"]", text) for text in texts)


def _may_set(definition: Definition, attribute: str) -> bool:
    nodes = (node for tree in definition.trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    is_assigned = any(isinstance(node.ctx, ast.Store) and node.attr == attribute for node in nodes)
    return is_assigned or bool(re.search("setattr|__dict__|save_hyperparameters", definition.source))


def _misuses_a_value(
    search: Search, trial: Trial, error: BaseException, step: FailedStep, catalogue: Catalogue
) -> bool:
    """Whether the expression that failed does something to a value that cannot work, and no guess made that value."""
    if trial.run and is_miscounted_result(trial.run.tape.stack, error):
        return True
    dtypes = {value.dtype for value in operands(error) if isinstance(value, Tensor)}
    match error, step.node:
        case RuntimeError(), ast.Call(ast.Attribute(_, "masked_fill" | "masked_fill_")) if torch.uint8 in dtypes:
            return True
        case RuntimeError(), ast.BinOp(op=ast.BitAnd() | ast.BitOr()) if torch.float32 in dtypes:
            return bool(trial.guess.inputs) and set(trial.guess.inputs) <= set(TOKENS)  # so it made the masks itself
        case IndexError(), ast.Subscript(base, ast.Constant(int())) if isinstance(step.value(base), nn.ModuleList):
            return not search.has_meaning("N", "h", "unknown")  # so the list has a fixed length
        case TypeError(), ast.Name() | ast.Attribute() as looped if type(step.value(looped)) is int:
            return names.is_a_count(label(looped))  # `for _ in n_layers`
        case TypeError(), ast.Call() as call if trial.run and _miscalls_torch(step, call, trial.run):
            return not has_guessed_objects(search)
    is_wrong_type = isinstance(error, TypeError) and _is_on_a_wrong_object(step, catalogue)
    return (is_wrong_type or is_projected_mask(error)) and not has_guessed_objects(search)


def _miscalls_torch(step: FailedStep, call: ast.Call, run: Pass) -> bool:
    """Whether, after the input was taken, a built-in function refused literals and the model's own tensors."""
    callee = step.value(call.func)
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    values = [step.value(node) for node in arguments if not isinstance(node, ast.Constant | ast.UnaryOp)]
    if isinstance(receiver := getattr(callee, "__self__", None), Tensor):
        values.append(receiver)
    are_computed = all(isinstance(value, Tensor) and value.requires_grad for value in values)
    return isinstance(callee, BuiltinFunctionType) and are_computed and any(map(is_dense, run.graph.live))


def _is_on_a_wrong_object(step: FailedStep, catalogue: Catalogue) -> bool:
    """Whether the step uses an object in a way that its type never allows.

    Examples are `x.shape(0)`, `dtype=x.float`, `x.size[0]`, and arithmetic on one of the code's own modules.
    """
    match step.node:
        case ast.Call(callee, _, keywords):
            dtypes = [step.value(keyword.value) for keyword in keywords if keyword.arg == "dtype"]
            has_a_bad_dtype = any(isinstance(dtype, _NEVER_GUESSED) for dtype in dtypes)
            return has_a_bad_dtype or isinstance(step.value(callee), tuple | ModuleType)
        case ast.Subscript(base) if not hasattr(step.value(base), "__getitem__"):
            used = [base]
        case ast.BinOp(left, _, right):
            used = [left, right]
        case ast.Name() | ast.Attribute() as looped:
            used = [looped]
        case _:
            return False
    values = [step.value(node) for node in used]
    is_own_module = any(isinstance(value, nn.Module) and id(type(value)) in catalogue.definitions for value in values)
    return is_own_module or any(isinstance(value, _NEVER_GUESSED) for value in values)
