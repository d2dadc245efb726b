"""When no guess runs: whether that is the code's own fault, and otherwise what to tell the user."""

import ast
import linecache
import re
from dataclasses import replace
from functools import reduce

from torch import Tensor, nn

from attnspec.bind import names
from attnspec.bind.candidates import holds_attention, is_named_a_part
from attnspec.bind.catalogue import Catalogue
from attnspec.bind.script import Binding, Unbound
from attnspec.bind.search import Found, Search
from attnspec.bind.settings import SIZES
from attnspec.bind.trials import Trial
from attnspec.loader import AbsentError
from attnspec.observe.frames import raised_at
from attnspec.observe.graph import Mismatch, Unreadable, is_dense
from attnspec.observe.handover import is_projected_mask
from attnspec.observe.observation import describe, is_refusal
from attnspec.observe.source import text_at
from attnspec.observe.specimen import Pass
from attnspec.subject import Place

_MISCALLED = r"missing \d+ required|unexpected keyword|positional arg"
# No guess makes an object of these types.
_NEVER_PASSED = r"^'(torch.Size|method|builtin_function_or_method|module)' object"
_OVER_A_COUNT = r"\bfor [_i] in (\w+\.)*(N|(n|num)_\w+)\b(?![.(\[])"
_MADE = ("part", "given", "config")  # roles of arguments that are calls, whose own arguments are slots too
_ADAPTER = "write an adapter: see docs/adapters.md."


def failure(search: Search, found: Found | None, name: str, catalogue: Catalogue) -> Binding | Unbound:
    """A binding that shows a crash, or the reason why there is none."""
    if found and found.trial.sites is not None:
        return Unbound(name, f"It ran, but no part of a Transformer was seen in it. If it has one, {_ADAPTER}")
    if found is None or (error := found.trial.error) is None:
        return Unbound(name, f"It has no `forward` whose call could be worked out. To check it, {_ADAPTER}")
    for each in (search.first or found, found):  # other arguments may only have led past a real crash
        guess, error = each.trial.guess, each.trial.error or error
        place = raised_at(error, name)
        crash = Binding(replace(guess, body=guess.body or ("return module",)), options={"certain": True})
        crash.stops_at = (place.file, place.line, type(error))
        plainly = place.file and (each is found or not each.trial.run)
        if isinstance(error, Mismatch) or (plainly and _is_certain(search, each, error, place, catalogue)):
            return crash
    tried = Binding(guess).assumed.removesuffix(", called as ")
    if isinstance(error, Unreadable):
        return Unbound(name, f"It ran as {tried}, but {error}.")
    where = f" at {place.cited}, in {place.component}" if place.line else ""
    built = any(slot.role == "part" for slot in search.slots)
    remedy = "Check the file that builds it from its parts, or give" if built else "Give"
    remedy += f" the constructor call, as in `attnspec check 'FILE:{name}(...)'`, or {_ADAPTER}"
    return Unbound(name, f"The best guess, {tried}, raised {describe(error).rstrip('.')}{where}. {remedy}", crash)


def is_inherent(search: Search, trial: Trial, catalogue: Catalogue) -> bool | None:
    """For an error whose kind tells: whether the code would raise it whatever a caller passed."""
    error = trial.error
    if not error or isinstance(error, Unreadable | AbsentError) or is_refusal(error) or "Absent" in str(error):
        return False
    place, parts = raised_at(error, ""), _has_guessed_objects(search) or "Vocabulary" in str(error)
    if isinstance(error, NameError) and not isinstance(error, UnboundLocalError):
        return "import *" not in "".join(linecache.getlines(place.file or ""))
    if re.search(
        r"of 'super' object needs an argument|attribute '\w+' already exists|mask with dtype unsigned char", str(error)
    ):
        return True
    if isinstance(error, AttributeError):
        owner = re.match(r"'(\w+)' object has no attribute|", str(error))[1]  # type: ignore[index]
        unset = owner == place.component or (isinstance(error.obj, nn.Module) and not parts)
        built_in = isinstance(error.obj, Tensor | tuple | list) and trial.progress > 0 and not parts
        plain = built_in or str(error).startswith("module ") or "before Module.__init__" in str(error)
        return plain or (unset and not _may_be_set(error, replace(place, component=owner), catalogue))
    if isinstance(error, TypeError) and re.search(_MISCALLED, str(error)):
        return not parts and not re.search(r"[(, ]\*+\w", text_at(place))
    if "'int' object is not iterable" in str(error) and re.search(_OVER_A_COUNT, text_at(place)):
        return True
    types = re.findall(r"(\w+)' object", str(error)) if isinstance(error, TypeError) else []
    of_its_own = any(d.is_module and d.name in types for d in catalogue.definitions.values())
    certain = of_its_own or is_projected_mask(error) or re.search(_NEVER_PASSED, str(error))
    return True if certain and not parts else None


def _has_guessed_objects(search: Search) -> bool:
    return any(slot.role in ("part", "table", "loss") for slot in search.slots)


def _is_certain(search: Search, found: Found, error: BaseException, place: Place, catalogue: Catalogue) -> bool:
    """Whether the code would raise this on the input that it is meant for. In doubt it is not."""
    if (inherent := is_inherent(search, found.trial, catalogue)) is not None:
        return inherent

    # Any other error must come after the input has been taken, on a call in which nothing was guessed.
    run, plan = found.trial.run, found.plan
    unsure = any(not slot.sure and slot.role != "flag" for slot in search.slots)  # flags were tried both ways
    guessed = found.choice or search.around.needed or unsure or _has_guessed_objects(search)
    if not run and not (found.choice or search.around.needed or unsure):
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
    return plain and (any(map(is_dense, run.graph.live)) or _stops_in_a_part(search, run, error, place, catalogue))


def _names_a_typed_size(search: Search, error: BaseException) -> bool:
    return any(int(number) in search.around.typed and int(number) > 7 for number in re.findall(r"\d+", str(error)))


def _cannot_be_built(search: Search, error: BaseException) -> bool:
    """Every argument was a size with a telling name, and other sizes did no better. The error must not be of a type."""
    passed = [(slot.role, text) for slot in search.slots if slot.role not in _MADE and (text := slot.text({}))]
    if isinstance(search.template, str) or not all(role in SIZES and re.match(r'[s0"]', text) for role, text in passed):
        return False
    if "NoneType" in str(error):
        return not search.around.unset and all(slot.role not in ("none", *_MADE) for slot in search.slots)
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
    return is_named_a_part(home) and of_tokens and not for_images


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
