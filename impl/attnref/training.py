"""§5.3 and §5.4: the optimiser, its learning rate and the loss."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from attnref.checks import check_sizes


def learning_rate(step: int, d_model: int = 512, warmup: int = 4000) -> float:
    """Eq. 3: a linear rise for `warmup` steps, then a fall as 1/√step. The first update is step 1."""
    check_sizes(step=step, d_model=d_model, warmup=warmup)
    rate: float = d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
    return rate


def adam(
    parameters: Iterable[Tensor], d_model: int = 512, warmup: int = 4000
) -> tuple[torch.optim.Adam, torch.optim.lr_scheduler.LambdaLR]:
    """§5.3: the optimiser and its schedule. Call `step` on one and then the other after each batch."""
    optimizer = torch.optim.Adam(parameters, lr=1.0, betas=(0.9, 0.98), eps=1e-9)  # LambdaLR multiplies this lr
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: learning_rate(n + 1, d_model, warmup))


def sequence_loss(
    model: Callable[[Tensor, Tensor], Tensor], source: Tensor, target: Tensor, pad_id: int = 0, smoothing: float = 0.1
) -> Tensor:
    """Label-smoothed cross-entropy per real token. A row of `target` is: start token, sentence, end token, padding."""
    logits = model(source, target[:, :-1])  # §3.1: the decoder's input is shifted right by one
    labels = target[:, 1:]  # (B, T−1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=pad_id, label_smoothing=smoothing)
