"""Causes in the loss and the learning rate."""

from attnspec.causes.cause import Cause

softmax_before_loss = Cause(
    "softmax-before-loss",
    "fault",
    summary="Probabilities go to a loss that takes logits. The model still trains, slowly, and the loss never "
    "gets near 0.",
    help="give cross_entropy the raw logits; it takes the softmax itself.",
    wrong="loss = F.cross_entropy(logits.softmax(-1), labels)",
    right="loss = F.cross_entropy(logits, labels)",
)

target_shift = Cause(
    "target-shift",
    "fault",
    summary="The target is shifted twice, or not at all. The model learns to skip a token, or to copy its input.",
    help="shift once: the decoder reads target[:, :-1] and is scored on target[:, 1:].",
    wrong="logits, labels = model(source, target), target",
    right="logits, labels = model(source, target[:, :-1]), target[:, 1:]",
)

padding_in_loss = Cause(
    "padding-in-loss",
    "fault",
    summary="Padding is in the loss's sum or its divisor, so a sentence's weight depends on the others in its batch.",
    help="leave out every position whose label is padding, from the sum and from the count.",
    wrong="loss = (losses * (labels != pad_id)).mean()",
    right="loss = losses[labels != pad_id].mean()",
)

smoothing_mass = Cause(
    "smoothing-mass",
    "fault",
    summary="The smoothed target does not sum to 1, or ε is misapplied.",
    help="take ε from the right class and share exactly that much out, or pass label_smoothing=ε to cross_entropy.",
    wrong="q = torch.full_like(logits, eps / V).scatter(-1, labels[..., None], 1 - eps)",
    right="q = torch.full_like(logits, eps / (V - 1)).scatter(-1, labels[..., None], 1 - eps)",
)

smoothing_amount = Cause(
    "smoothing-amount",
    "variant",
    summary="The labels are smoothed by another ε than the paper's 0.1, or not at all.",
    help="if that is meant, say so with attnspec.training(smoothing=...).",
    wrong="loss = F.cross_entropy(logits, labels, ignore_index=pad_id)",
    right="loss = F.cross_entropy(logits, labels, ignore_index=pad_id, label_smoothing=0.1)",
)

schedule_wrong = Cause(
    "schedule-wrong",
    "fault",
    summary="The learning rate is not that of Eq. 3: it starts from the wrong step, or has another constant or "
    "exponent.",
    help="use d_model**-0.5 * min(step**-0.5, step * warmup**-1.5) from step 1; under LambdaLR, give the "
    "optimiser lr=1.",
    wrong="LambdaLR(Adam(parameters, lr=1e-3), lambda n: rate(n + 1))",
    right="LambdaLR(Adam(parameters, lr=1.0), lambda n: rate(n + 1))",
)
