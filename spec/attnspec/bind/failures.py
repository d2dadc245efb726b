"""When no guess runs: the crash to show, or else what to tell the user."""

from dataclasses import replace

from attnspec.bind.binding import Binding, Unbound
from attnspec.bind.catalogue import Definition
from attnspec.bind.crashes import raises_on_valid_input
from attnspec.bind.search import Search, TriedCall
from attnspec.bind.traits import misspelt_forward
from attnspec.bind.trials import Guess
from attnspec.confinement import may_be_refusal
from attnspec.errors import describe
from attnspec.loader import as_absent_error
from attnspec.loader.modules import is_installed
from attnspec.trace.errors import Mismatch, Opaque, Unreadable, is_refusal
from attnspec.trace.frames import raised_at

ADAPTER_HINT = "write an adapter: see docs/adapters.md."


def failure(search: Search, tried: TriedCall | None, definition: Definition, may_crash: bool) -> Binding | Unbound:
    """A binding that shows a crash, or the reason why there is none."""
    name = definition.name
    if tried and tried.trial.sites is not None:
        return unreadable(name, "no part of a Transformer was seen in it")
    if tried is None or (error := tried.trial.error) is None:
        return without_forward(definition)
    crashes = []
    # The likeliest constructor comes first, since other arguments may only lead past a real crash.
    for each in (search.first or tried, tried) if may_crash else ():
        error = each.trial.error or error
        crashes.append(crash := as_crash(each.trial.guess, error))
        may_count = raised_at(error, name).file and (each is tried or not each.trial.run)
        if isinstance(error, Mismatch):
            return crash
        if may_count and raises_on_valid_input(search, each, error, definition.catalogue):
            return crash
    assumed = Binding(tried.trial.guess).assumed.removesuffix(", called as ")
    if isinstance(error, Opaque):
        return Unbound(name, f"It ran, but {error}. Offer the attention as a kernel: see docs/functions.md.")
    if isinstance(error, Unreadable):
        return Unbound(name, f"It ran as {assumed}, but {error}.")
    remedy = "Check the file that builds it from its parts, or give" if search.has_meaning("part") else "Give"
    remedy += f" the constructor call, as in `attnspec check 'FILE:{name}(...)'`, or {ADAPTER_HINT}"
    return Unbound(name, f"The best guess, {assumed}, {stopped_by(error, remedy)}", crashes)


def as_crash(guess: Guess, error: BaseException) -> Binding:
    """A binding whose call is declared valid, so that the error is reported as the code's fault."""
    place, whole = raised_at(error, ""), replace(guess, body=guess.body or ("return module",))
    return Binding(whole, options={"certain": True}, stops_at=(place.file, place.line, type(error)))


def unreadable(name: str, why: str) -> Unbound:
    return Unbound(name, f"It ran, but {why}. Name the classes that you want checked, or {ADAPTER_HINT}")


def without_forward(definition: Definition) -> Unbound:
    near = misspelt_forward(definition)
    if not near:
        reason = f"It has no `forward`. Write one, or, if it is called in another way, {ADAPTER_HINT}"
    elif near != "forward":
        reason = f"It has no `forward`. If `{near}` is meant to be that, rename it."
    else:
        reason = f"It has no `forward` whose call could be worked out. To check it, {ADAPTER_HINT}"
    return Unbound(definition.name, reason)


def stopped_by(error: BaseException, remedy: str) -> str:
    """What was raised and where, with the advice that fits. `remedy` is for an error that a guess may have caused."""
    place = raised_at(error, "")
    where = f" at {place.cited}, in {place.component}" if place.line else ""
    if package := _missing_package(error):
        return f"needs the package `{package}`{where}. Install it where attnspec runs, and check again."
    if isinstance(error, NotImplementedError) and is_refusal(error):
        remedy = "Finish it, or name the classes that you want checked."
    elif isinstance(error, FileNotFoundError):
        remedy = f"If the model can do without that file, give its constructor call, or {ADAPTER_HINT}"
    elif may_be_refusal(error):
        remedy = "A check can change no file of yours, and reach no network. Leave that step to the training script."
    return f"raised {describe(as_absent_error(error) or error).rstrip('.')}{where}. {remedy}"


def _missing_package(error: BaseException) -> str | None:
    if absence := as_absent_error(error):
        package = (absence.absent.package or "").partition(".")[0]
    else:
        package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    return package if package and not is_installed(package) else None
