"""How causes of other topics show in a whole model's outputs, when none of its stages has shown them."""

import numpy as np

from attnspec.causes.cause import ANY_FAULT, Sign
from attnspec.causes.general import unexplained
from attnspec.causes.masks import causal_sees_future, padding_leaks
from attnspec.paper.cases import Scenario
from attnspec.parts.model import NOTHING, Dependence


@causal_sees_future.recogniser("model.causal")
def _looks_ahead_in_training(dependence: Dependence) -> Sign | None:
    modes = dependence.causal_modes()
    if [mode for mode in modes if np.triu(dependence.reach("target", mode), 1).max() > NOTHING] == ["training"]:
        says = "lets a later token move an earlier output in training mode."
        return Sign(dependence.looks_ahead_in_training_at(), says, unless=ANY_FAULT)
    return None


def _is_finite(dependence: Dependence, scenario: Scenario) -> bool:
    return bool(np.isfinite(dependence.real_outputs(scenario)).all())


@padding_leaks.recogniser("model.finite")
def _has_nan_only_with_padding(dependence: Dependence) -> Sign | None:
    if _is_finite(dependence, "open") and not _is_finite(dependence, "masked"):
        says = "gives NaN at real positions of a padded batch."
        return Sign(dependence.first_nan_at("masked"), says, unless=ANY_FAULT)
    return None


@unexplained.recogniser("model.finite")
def _has_nan(dependence: Dependence) -> Sign | None:
    if not _is_finite(dependence, "open"):
        return Sign(dependence.first_nan_at("open"), "first gives NaN here.", unless=ANY_FAULT)
    return None
