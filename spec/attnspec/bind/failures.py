"""When no guess runs: the crash to show, or else what to tell the user."""

from dataclasses import replace

from attnspec.bind.catalogue import Catalogue
from attnspec.bind.crashes import is_certain
from attnspec.bind.script import Binding, Unbound
from attnspec.bind.search import Found, Search
from attnspec.observe.frames import raised_at
from attnspec.observe.graph import Mismatch, Unreadable
from attnspec.observe.observation import describe

_ADAPTER = "write an adapter: see docs/adapters.md."


def failure(search: Search, found: Found | None, name: str, catalogue: Catalogue) -> Binding | Unbound:
    """A binding that shows a crash, or the reason why there is none."""
    if found and found.trial.sites is not None:
        return Unbound(name, f"It ran, but no part of a Transformer was seen in it. If it has one, {_ADAPTER}")
    if found is None or (error := found.trial.error) is None:
        return Unbound(name, f"It has no `forward` whose call could be worked out. To check it, {_ADAPTER}")
    crashes = []
    for each in (search.first or found, found):  # other arguments may only have led past a real crash
        guess, error = each.trial.guess, each.trial.error or error
        place = raised_at(error, name)
        crash = Binding(replace(guess, body=guess.body or ("return module",)), options={"certain": True})
        crash.stops_at = (place.file, place.line, type(error))
        crashes.append(crash)
        plainly = place.file and (each is found or not each.trial.run)
        if isinstance(error, Mismatch) or (plainly and is_certain(search, each, error, place, catalogue)):
            return crash
    tried = Binding(guess).assumed.removesuffix(", called as ")
    if isinstance(error, Unreadable):
        return Unbound(name, f"It ran as {tried}, but {error}.")
    where = f" at {place.cited}, in {place.component}" if place.line else ""
    built = any(slot.role == "part" for slot in search.slots)
    remedy = "Check the file that builds it from its parts, or give" if built else "Give"
    remedy += f" the constructor call, as in `attnspec check 'FILE:{name}(...)'`, or {_ADAPTER}"
    return Unbound(name, f"The best guess, {tried}, raised {describe(error).rstrip('.')}{where}. {remedy}", crashes)
