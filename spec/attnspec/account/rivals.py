"""The other readings of a binding: those that differ from it in one guess, and run as well as it does."""

from collections.abc import Callable, Iterator
from functools import partial

from attnspec.bind.binding import Binding
from attnspec.bind.choices import Choice, alternatives
from attnspec.subject import ChoiceKind, Offer, Rival


def rivals(binding: Binding, offer: Callable[[Binding], Offer], kinds: set[ChoiceKind]) -> Iterator[Rival]:
    for choice, other in alternatives(binding, lambda choice: choice.kind in kinds and not _is_a_size(choice)):
        if other.is_as_good:
            taken, left = _in_words(choice, other.value), _in_words(choice, choice.value)
            adopt = partial(_adopt, binding, other.binding)
            yield Rival(offer(other.binding), choice.kind, binding.guess.name, taken, left, adopt)


def _is_a_size(choice: Choice) -> bool:
    """Code must be right at any size, and a fault may well vanish with one head or one layer."""
    return choice.value.startswith("s.")


def _in_words(choice: Choice, value: str) -> str:
    return value if choice.kind == "inputs" else f"{choice.name}={value}"


def _adopt(binding: Binding, other: Binding) -> None:
    """In place, so that `attnspec bind` prints the reading that was judged."""
    vars(binding).update(vars(other))
