"""Whether an error is the code's own, or may come from a guess. In doubt it is the guess's."""

import ast
import linecache
import re
from collections.abc import Container, Iterable
from dataclasses import replace
from difflib import get_close_matches
from types import BuiltinFunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.calls import USUAL_LAYOUT, Plan
from attnspec.bind.catalogue import Catalogue, Definition
from attnspec.bind.empty_buffers import uses_an_empty_buffer
from attnspec.bind.failed_steps import (
    FailedStep,
    is_shape_clash,
    may_have_met_none,
    met_none,
    numbers_in,
    operands,
    steps_of,
    users_step,
)
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.slot_options import SIZES
from attnspec.bind.slots import Slot
from attnspec.bind.traits import holds_attention, is_named_a_part
from attnspec.bind.trials import OutOfBudget, Trial
from attnspec.bind.usage import label
from attnspec.loader import Absent
from attnspec.observe.miscalls import is_miscounted_result, is_projected_mask
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import TOKENS, Sizes
from attnspec.subject import Place
from attnspec.trace.errors import is_obstacle, is_refusal
from attnspec.trace.frames import is_users, raised_at
from attnspec.trace.graph import is_dense
from attnspec.trace.source import text_at
from attnspec.trace.syntax import parsed

_REGISTERING_METHODS = {
    method.__code__
    for method in (nn.Module.add_module, nn.Module.register_buffer, nn.Module.register_parameter, nn.Module.__setattr__)
}
_NEVER_GUESSED = (torch.Size, MethodType, BuiltinFunctionType, ModuleType)  # no guess makes an object of these types
# The meanings of arguments that are calls, whose own arguments are slots too.
_NESTED_CALLS = ("part", "project part", "config")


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
        return not _has_guessed_objects(search)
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


def _has_guessed_objects(search: Search) -> bool:
    return search.has_meaning("part", "table", "loss")


def _registers_its_own_value(search: Search, last: FailedStep) -> bool:
    """Whether the value that torch refused as a module, buffer or parameter cannot be one of our guesses."""
    _, _, value = (last.frame.f_locals[name] for name in last.frame.f_code.co_varnames[:3])
    passes_a_guessed_value = any(slot.meaning in ("activation", "unknown") and slot.text({}) for slot in search.slots)
    return not (isinstance(value, int | float | str | Absent) or passes_a_guessed_value or _has_guessed_objects(search))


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
    owner, place, guessed = error.obj, raised_at(error, ""), _has_guessed_objects(search)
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
            return not _has_guessed_objects(search)
    is_wrong_type = isinstance(error, TypeError) and _is_on_a_wrong_object(step, catalogue)
    return (is_wrong_type or is_projected_mask(error)) and not _has_guessed_objects(search)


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


def raises_on_valid_input(search: Search, tried: TriedCall, error: BaseException, catalogue: Catalogue) -> bool:
    """Whether the code would raise this on the input that it is meant for."""
    if (inherent := raises_on_any_arguments(search, tried.trial, catalogue)) is not None:
        return inherent
    unsure = (slot for slot in search.slots if not slot.sure and slot.meaning != "flag")  # flags were tried both ways
    if tried.picks or search.globals.needed or any(_may_matter(search, tried, slot) for slot in unsure):
        return False
    run, plan, sizes = tried.trial.run, tried.plan, tried.trial.guess.sizes
    if not run:
        return _cannot_be_built(search, error)
    if not plan or not _is_a_plain_call(search, tried.trial, plan, run) or _may_come_from_sizes(search, tried, error):
        return False
    if may_have_met_none(error) or _may_come_from_masks(search, tried.trial, plan, run, error):
        return False
    return _took_the_input(run, sizes, error) or _stops_in_a_part(search, run, error, catalogue)


def _cannot_be_built(search: Search, error: BaseException) -> bool:
    """Whether the constructor is at fault: each argument was a plainly named size, and no other sizes did better."""
    simple = (slot for slot in search.slots if slot.meaning not in _NESTED_CALLS)
    passed = [(slot.meaning, text) for slot in simple if (text := slot.text({}))]
    all_plain = all(meaning in SIZES and text.startswith(("s.", "0", '"')) for meaning, text in passed)
    if isinstance(search.template, str) or not all_plain or search.globals.needs_launcher:
        return False
    if met_none(error):  # the None is the code's own, unless an argument of ours may have held it
        return not search.has_meaning("none", *_NESTED_CALLS)
    where = f"{text_at(raised_at(error, ''))} {steps_of(error)[-1].frame.f_globals.get('__name__')}"
    is_a_bad_value = type(error) in (ValueError, RuntimeError, IndexError) and not names.mentions_gpu_or_files(where)
    return is_a_bad_value and not _shows_a_number_of_the_code(search, error)


def _shows_a_number_of_the_code(search: Search, error: BaseException) -> bool:
    """Whether the error shows a literal or a global of the code's, with which our sizes may have to agree."""
    return _shows_any(error, {*search.globals.literals, *search.globals.values.values()})


def _shows_any(error: BaseException, numbers: Container[object]) -> bool:
    """Whether the error shows one of these numbers. Small ones do not count, since they are axes."""
    return any(number > Sizes.S and number in numbers for number in numbers_in(error))


def _is_a_plain_call(search: Search, trial: Trial, plan: Plan, run: Pass) -> bool:
    """Whether nothing in the call was guessed, and the search was not cut short."""
    if _has_guessed_objects(search) or plan.layout != USUAL_LAYOUT or search.bench.budget < 0 or plan.unknowns:
        return False
    # Segments are filled with zeros, which are always valid.
    if any(names.meaning_in_call(argument.name) != "segments" for argument in plan.options):
        return False
    if _takes_vectors_for_labels(run):
        return False
    # Vectors beside tokens may have been meant as anything.
    return trial.needs_memory or not (run.tape.lookups and any(node.roots for node in run.tape.inputs.values()))


def _takes_vectors_for_labels(run: Pass) -> bool:
    """Whether the code turns a sequence of our vectors into whole numbers, as it would one-hot labels."""
    vectors = {node for node in run.tape.inputs.values() if node.roots}
    return any(node.value.dtype == torch.int64 and not vectors.isdisjoint(node.parents) for node in run.tape.nodes)


def _may_matter(search: Search, tried: TriedCall, slot: Slot) -> bool:
    """Whether this argument may have caused the error.

    It did not cause a clash of shapes if each of its other values gives the very same error.
    """
    trial, others = tried.trial, slot.others(tried.picks)
    if not tried.plan or not others or slot.meaning not in ("unknown", "d_model", "hidden"):
        return True
    if not isinstance(trial.error, RuntimeError) or len(numbers_in(trial.error)) < 2:
        return True
    if any(isinstance(value, nn.Parameter | nn.Linear) for value in operands(trial.error)):
        return True  # weights may be made for an input of another shape
    fresh = search.restarted()
    guesses = (search.rebuilt(trial.guess, {**tried.picks, slot: option}) for option in others)
    try:
        return any(fresh.attempt(guess, tried.plan).obstacle != trial.obstacle for guess in guesses)
    except OutOfBudget:
        return True


def _may_come_from_sizes(search: Search, tried: TriedCall, error: BaseException) -> bool:
    sizes = tried.trial.guess.sizes
    if not sizes.d_k == sizes.d_v == sizes.d_model // sizes.h:  # the code fixed sizes that do not agree
        return True
    if (search.slots and shows_a_stated_size(search, sizes, error)) or _holds_a_shared_module(search, tried.trial):
        return True
    widths = [slot for slot in search.slots if slot.meaning in ("d_model", "hidden")]
    if len(widths) < 2 or isinstance(error, TypeError | UnboundLocalError):
        return False
    return sum(_may_matter(search, tried, slot) for slot in widths) > 1


def shows_a_stated_size(search: Search, sizes: Sizes, error: BaseException, agreeing: Iterable[int] = ()) -> bool:
    """Whether the error has a number that is written in the code, which the input may have to agree with.

    The input is known to agree with the numbers in `agreeing`.
    """
    return _shows_any(error, search.globals.literals - sizes.of_sequences - set(agreeing))


def _holds_a_shared_module(search: Search, trial: Trial) -> bool:
    """Whether a new instance holds a module that it did not build, such as a singleton made for an earlier guess."""
    fresh = search.restarted().bench.build(trial.guess)
    if isinstance(fresh, Exception) or not isinstance(fresh.module, nn.Module):
        return False
    constructors = (getattr(type(part).__init__, "__code__", None) for part in fresh.module.modules())
    return any(code and is_users(code.co_filename) and code not in fresh.built_lines.entered for code in constructors)


def _may_come_from_masks(search: Search, trial: Trial, plan: Plan, run: Pass, error: BaseException) -> bool:
    """Whether a mask may have caused the error. Not if none was used, or if the same happens without them."""
    place = raised_at(error, "")
    masks = [node for node in run.tape.inputs.values() if not node.roots and not node.ids]
    if not names.says_mask(text_at(place)) and not any(n.follows(mask) for n in run.graph.live for mask in masks):
        return False
    other = search.attempt(trial.guess, plan.without_masks()).error if search.bench.budget > 0 else None
    return not other or (raised_at(other, ""), type(other)) != (place, type(error))


def _took_the_input(run: Pass, sizes: Sizes, error: BaseException) -> bool:
    """Whether the code accepted the input.

    It did if the input passed a linear map, or if the tokens were embedded and then sizes that we chose clashed with
    each other.
    """
    ours = {*replace(sizes, max_len=0).of_sequences, 1, 2}
    embedded = bool(run.tape.lookups) and is_shape_clash(error) and {*numbers_in(error)} <= ours
    return embedded or any(map(is_dense, run.graph.live))


def _stops_in_a_part(search: Search, run: Pass, error: BaseException, catalogue: Catalogue) -> bool:
    """Whether the error is in a part of a model that takes tokens, so that the shape of the part's input is known.

    This is asked of an error that came before any linear map, which otherwise suggests a wrongly shaped input.
    """
    every, name = catalogue.definitions.values(), raised_at(error, "").component
    home = next((d for d in every if d.name == name and d.is_module), None)
    if not home or not run.graph.live or _shows_a_number_of_the_code(search, error):
        return False
    if home.has_attention:
        return bool(run.tape.lookups)
    models = [d for d in every if home in d.reach and holds_attention(d)]
    source = "\n".join(part.source for model in models for part in model.reach)
    of_tokens = "Embedding(" in source and not re.search(r"nn\.\w+2d", source)
    per_head = any(model.has_attention for model in models) or names.works_on_heads(home.name)
    return is_named_a_part(home) and of_tokens and not per_head
