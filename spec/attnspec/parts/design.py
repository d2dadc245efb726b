"""The choices that an attention makes, as they were measured, in words."""

from attnspec.paper.masks import Window
from attnspec.parts.attention import Attention
from attnspec.parts.rotary import Turn


def design_of(attention: Attention) -> dict[str, str]:
    """By topic. Two attentions that choose alike have equal words."""
    design = {"heads": _heads(attention)}
    if turn := attention.rotary:
        is_sound = turn.along == "positions" and (attention.scores_depend_on_distance or attention.turns_q_and_k_alike)
        design["rotary positions"] = _rotation(turn) if is_sound else "no sound rotation: see `attnspec check`"
    if window := attention.window:
        design["window"] = window_in_words(window)
    return design


def window_in_words(window: Window) -> str:
    after = f", and {window.ahead} after" if window.ahead else ""
    return f"a position sees itself and {window.behind} before{after}"


def _heads(attention: Attention) -> str:
    h, groups = attention.sizes.h, attention.grouping
    if len(set(groups)) == h:
        return f"{h}, each with its own keys and values"
    return f"{h} share {len(set(groups))} of keys and values, in the order {' '.join(map(str, groups))}"


def _rotation(turn: Turn) -> str:
    pairs = {"neighbours": "pairs of neighbours", "halves": "pairs from two halves", "other": "pairs of its own"}
    words = [pairs[turn.pairing], f"{turn.turned} of {turn.vectors.shape[-1]} features turned"]
    if turn.is_learned:
        words.insert(0, "learned frequencies")
    elif turn.is_on_a_grid:
        words.insert(0, "on a grid")
    elif turn.base:
        words.insert(0, f"base {turn.base:,.0f}")
        if abs(turn.frequencies[0] - 1) > 1e-3:
            words.append(f"positions divided by {1 / turn.frequencies[0]:.3g}")
        if turn.slowed_by * turn.frequencies[0] > 1.1:
            words.append(f"low frequencies divided by {turn.slowed_by * turn.frequencies[0]:.2g} or more")
    if not turn.keeps_lengths:
        words.append("lengths that change with the position")
    elif abs(turn.factor - 1) > 1e-2:
        words.append(f"lengths multiplied by {turn.factor:.3g}")
    return "; ".join(words)
