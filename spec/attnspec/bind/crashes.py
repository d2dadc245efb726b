"""Whether an error is the code's own, or may come from a guess. In doubt it is the guess's."""

import ast
import linecache
import re
from dataclasses import astuple, replace
from functools import reduce

import torch
from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.search import Found, Search
from attnspec.bind.slot_options import SIZES
from attnspec.bind.traits import holds_attention, is_named_a_part
from attnspec.bind.trials import Trial, numbers_in
from attnspec.observe.miscalls import is_miscounted_result, is_projected_mask
from attnspec.observe.specimen import Pass
from attnspec.paper.cases import TOKENS
from attnspec.subject import Place
from attnspec.trace.errors import is_obstacle, is_refusal
from attnspec.trace.frames import raised_at
from attnspec.trace.graph import is_dense
from attnspec.trace.source import text_at

_MISCALLED = r"missing \d+ required|unexpected keyword|positional arg"
# Mistakes in the use of a class or of torch, whatever the arguments.
_MISUSED = (
    r"of 'super' object needs an argument|obj must be an instance or subtype"
    r"|attribute '\w+' already exists|mask with dtype unsigned char"
)
# And these, unless a part or an activation was guessed.
_MISBUILT = r'missing the required "forward"|is not a Module subclass|maximum recursion depth'
# No guess makes an object of these types.
_NEVER_PASSED = r"'(torch.Size|method|builtin_function_or_method|module)'|'tuple' object is not callable"
_OVER_A_COUNT = r"\bfor [_i] in (\w+\.)*(N|(n|num)_\w+)\b(?![.(\[])"
_MADE = ("part", "given", "config")  # roles of arguments that are calls, whose own arguments are slots too


def is_inherent(search: Search, trial: Trial, catalogue: Catalogue) -> bool | None:
    """For an error whose kind tells: whether the code would raise it whatever a caller passed."""
    error = trial.error
    if not error or is_obstacle(error) or is_refusal(error) or "Absent" in str(error):
        return False
    place, parts = raised_at(error, ""), _has_guessed_objects(search) or "Vocabulary" in str(error)
    if isinstance(error, NameError) and not isinstance(error, UnboundLocalError):
        return "import *" not in "".join(linecache.getlines(place.file or ""))
    if re.search(_MISUSED, str(error)) or (trial.run and is_miscounted_result(trial.run.tape.stack, error)):
        return True
    if re.search(_MISBUILT, str(error)):
        chosen = any(slot.role in ("activation", "unknown") and slot.text({}) for slot in search.slots)
        return not parts and not (chosen and "subclass" in str(error)) and f"[{search.name}]" not in str(error)
    if re.search(r'"bitwise_\w+" not implemented', str(error)) and set(trial.guess.inputs) <= set(TOKENS):
        return bool(trial.guess.inputs)
    if re.fullmatch(r"index \d+ is out of range", str(error)) and re.search(r"self\.\w+\[\d\]", text_at(place)):
        return all(slot.role not in ("N", "h", "unknown") for slot in search.slots) or None  # a list of fixed length
    if isinstance(error, AttributeError):
        owner = re.match(r"'(\w+)' object has no attribute|", str(error))[1]  # type: ignore[index]
        unset = owner == place.component or (isinstance(error.obj, nn.Module) and not parts)
        built_in = isinstance(error.obj, Tensor | tuple | list) and trial.progress > 0 and not parts
        plain = built_in or str(error).startswith("module ") or "before Module.__init__" in str(error)
        return plain or (unset and not _may_be_set(error, replace(place, component=owner), catalogue))
    if isinstance(error, TypeError) and re.search(_MISCALLED, str(error)):
        # One of torch's functions says the same of an argument of the wrong kind.
        torchs = str(error).startswith("Tensor.") or hasattr(torch, str(error).partition("(")[0])
        untaken = trial.run and not (trial.run.tape.lookups or any(map(is_dense, trial.run.graph.live)))
        doubtful = torchs and (untaken or not all(slot.sure for slot in search.slots))
        return not parts and not doubtful and not re.search(r"[(, ]\*+\w", text_at(place))
    if "'int' object is not iterable" in str(error) and re.search(_OVER_A_COUNT, text_at(place)):
        return True
    types = re.findall(r"(\w+)' object", str(error)) if isinstance(error, TypeError) else []
    of_its_own = any(d.is_module and d.name in types for d in catalogue.definitions.values())
    certain = of_its_own or is_projected_mask(error) or re.search(_NEVER_PASSED, str(error))
    return True if certain and not parts else None


def _has_guessed_objects(search: Search) -> bool:
    return any(slot.role in ("part", "table", "loss") for slot in search.slots)


def is_certain(search: Search, found: Found, error: BaseException, place: Place, catalogue: Catalogue) -> bool:
    """Whether the code would raise this on the input that it is meant for. In doubt it is not."""
    if (inherent := is_inherent(search, found.trial, catalogue)) is not None:
        return inherent

    # Any other error must come after the input has been taken, on a call in which nothing was guessed.
    run, plan = found.trial.run, found.plan
    unsure = any(not slot.sure and slot.role != "flag" for slot in search.slots)  # flags were tried both ways
    guessed = found.choice or search.globals.needed or unsure or _has_guessed_objects(search)
    if not run and not (found.choice or search.globals.needed or unsure):
        return _cannot_be_built(search, error)
    if not run or not plan or guessed or plan.layout != "batch-first" or search.bench.left < 0:
        return False
    if any(names.argument(argument.name) != "segments" for argument in plan.alternatives):  # zeros are always valid
        return False
    if run.tape.lookups and any(node.roots for node in run.tape.inputs.values()) and not found.trial.needs_memory:
        return False  # vectors beside tokens may have been meant as anything
    sizes = found.trial.guess.sizes
    if not sizes.d_k == sizes.d_v == sizes.d_model // sizes.h:  # the code's own, perhaps left from a scratch cell
        return False
    if search.slots and any(n > 7 for n in {*numbers_in(error)} & search.globals.typed - {*astuple(sizes)}):
        return False  # some size may have to agree with one that is typed in
    widths = sum(slot.role in ("d_model", "hidden") for slot in search.slots)
    masks = [node for node in run.tape.inputs.values() if not node.roots and not node.ids]
    masked = "mask" in text_at(place) or any(node.follows(mask) for node in run.graph.live for mask in masks)
    if masked and search.bench.left > 0:  # it is not the masks' doing if it happens without them too
        bare = reduce(lambda plan, mask: plan.given(mask, "None"), plan.masks, plan)
        other = search.attempt(found.trial.guess, bare).error
        masked = not other or (raised_at(other, place.component), type(other)) != (place, type(error))
    plain = (
        (widths <= 1 or isinstance(error, TypeError | UnboundLocalError)) and not masked and "None" not in str(error)
    )
    ours = {*astuple(replace(sizes, max_len=0)), 1, 2}
    embedded = bool(run.tape.lookups) and "size of tensor" in str(error) and {*numbers_in(error)} <= ours
    taken = embedded or any(map(is_dense, run.graph.live))
    return plain and (taken or _stops_in_a_part(search, run, error, place, catalogue))


def _names_a_typed_size(search: Search, error: BaseException) -> bool:
    return any(number > 7 for number in {*numbers_in(error)} & {*search.globals.typed, *search.globals.values.values()})


def _cannot_be_built(search: Search, error: BaseException) -> bool:
    """Every argument was a size with a telling name, and other sizes did no better. The error must not be of a type."""
    passed = [(slot.role, text) for slot in search.slots if slot.role not in _MADE and (text := slot.text({}))]
    if isinstance(search.template, str) or not all(role in SIZES and re.match(r'[s0"]', text) for role, text in passed):
        return False
    if search.globals.unset:
        return False
    if "NoneType" in str(error):
        return all(slot.role not in ("none", *_MADE) for slot in search.slots)
    of_a_value = type(error) in (ValueError, RuntimeError, IndexError) and not re.search("(?i)cuda|file", str(error))
    return of_a_value and not _names_a_typed_size(search, error)


def _stops_in_a_part(search: Search, run: Pass, error: BaseException, place: Place, catalogue: Catalogue) -> bool:
    """Before any linear map, an error counts in a token model's attention; or in its positions or norm, on any call."""
    every = catalogue.definitions.values()
    home = next((d for d in every if d.name == place.component and d.is_module), None)
    if not home or not run.graph.live or _names_a_typed_size(search, error):
        return False
    if home.has_attention:
        return bool(run.tape.lookups)
    users = [d for d in every if home in d.reach and holds_attention(d)]
    of_tokens = any("Embedding(" in part.source for d in users for part in d.reach)
    for_images = any(re.search(r"nn\.\w+2d", part.source) for d in users for part in d.reach)
    per_head = any(d.has_attention for d in users) or re.search("(?i)rot|rope|rel", home.name)
    return is_named_a_part(home) and of_tokens and not for_images and not per_head


def _may_be_set(error: AttributeError, place: Place, catalogue: Catalogue) -> bool:
    """Whether its class, a relative or any caller sets the attribute, so that another use of it might have."""
    attribute = re.escape(str(error).rstrip("'").rpartition("'")[2])
    classes = [d for d in catalogue.definitions.values() if d.is_class]
    own = [d.value for d in classes if d.name == place.component]
    family = [d for d in classes if any(issubclass(d.value, cls) or issubclass(cls, d.value) for cls in own)]
    neighbours = catalogue.program.neighbours
    texts = ["".join(linecache.getlines(place.file or ""))]
    texts += [source.text for source in neighbours.sources(mentioning=attribute)] if neighbours else []
    nodes = (node for d in family for tree in d.trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    inside = any(isinstance(node.ctx, ast.Store) and node.attr == attribute for node in nodes)
    inside |= any(re.search("setattr|__dict__|save_hyper", d.source) for d in family)
    outside = any(re.search(rf"(?<!\bself)\.{attribute}\s*=[^=]|['\"]{attribute}['\"]", text) for text in texts)
    return inside or outside or not own
