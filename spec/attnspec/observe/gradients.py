"""What autograd makes of a forward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnspec.observe.parameters import weights_read
from attnspec.observe.raw_data import data_inputs, preparation
from attnspec.observe.specimen import Pass
from attnspec.observe.state import writes_to
from attnspec.parts.model import GRADIENT_TOLERANCE
from attnspec.subject import Place
from attnspec.trace.estimators import straight_through
from attnspec.trace.tape import Node


@torch.enable_grad()
def gradient_errors(run: Pass) -> dict[Place, float]:
    """For each line that leaves the autograd graph: how far that alone moves the gradient, relative to its length.

    Detaching the maximum in a softmax moves it by nothing. Straight-through estimators are left out.
    """
    if not any(node.tracked for node in run.graph.live if node.op != "input" and node.call.caller):
        return {}  # all of it runs without gradients, so it is for inference
    cuts, estimators = _cuts_and_estimators(run)
    if not cuts:
        return {}
    data = data_inputs(run)
    starts = weights_read(run) + [node for node in run.tape.inputs.values() if node.roots and node not in data]
    direction = run.graph.noise(run.output)

    def gradient(output: Tensor, inputs: list[Tensor]) -> Tensor:
        total = (output * direction).sum()
        if not total.requires_grad:
            return torch.zeros(sum(tensor.numel() for tensor in inputs))
        parts = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def replayed(cut_at: Place | None) -> Tensor:
        """The gradient with this line alone cut. A replay passes gradients through all but the values it is given."""
        variables = {node: node.value.clone().requires_grad_() for node in starts}
        constants = {node: node.value for node in [*estimators, *(cut for cut in cuts if cut.place == cut_at)]}
        (output,) = run.graph.replay(variables | constants, [run.output])
        return gradient(output, list(variables.values()))

    uncut = replayed(None)

    def error(observed: Tensor) -> float:
        return float(((observed - uncut).norm() / uncut.norm()).nan_to_num())

    try:
        own = gradient(run.output.tensor, [node.tensor for node in starts])
    except RuntimeError:  # another clause reports a backward pass that fails
        own = None
    if own is not None and own.isfinite().all() and error(own) <= GRADIENT_TOLERANCE:
        return {}  # an autograd.Function makes up for the cuts
    return {place: error(replayed(place)) for place in dict.fromkeys(cut.place for cut in cuts)}


def _cuts_and_estimators(run: Pass) -> tuple[list[Node], list[Node]]:
    """The steps toward the output that leave the autograd graph: the plain ones, and those of estimators."""
    untracked = (node for node in run.tape.nodes if node.real and not node.tracked)
    cuts = [node for node in untracked if any(parent.tracked for parent in node.parents) and run.output.follows(node)]
    estimators = straight_through(run.tape.nodes, set(cuts)) if cuts else []
    return [node for node in cuts if node not in estimators], list(estimators)


@torch.enable_grad()
def backward_runs(results: list[Tensor]) -> bool:
    try:
        torch.autograd.backward([result.sum() for result in results if result.requires_grad])
    except RuntimeError:
        return False
    return True


def overwrite_before_backward(record: Callable[[], Pass]) -> Place | None:
    """The first write in place to a value that the backward pass of this recording then asks for."""
    stale: list[tuple[Tensor, int]] = []  # each such value, and how often it was written to since autograd saved it

    def save(tensor: Tensor) -> tuple[Tensor, int]:
        return tensor.detach(), tensor._version

    def load(saved: tuple[Tensor, int]) -> Tensor:
        tensor, version = saved
        if tensor._version != version:
            stale.append((tensor, tensor._version - version))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, load):
        run = record()
    backward_runs([node.tensor for node in run.results])
    if not stale:
        return None
    tensor, count = stale[0]
    since_saved = writes_to(tensor, run)[-count:]
    if not since_saved:
        return run.place()
    return None if since_saved[0] in preparation(run) else since_saved[0].place  # real data takes no gradient
