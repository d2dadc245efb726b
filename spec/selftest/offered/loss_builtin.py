"""The loss as most people write it: torch's cross-entropy on flattened logits."""

from torch import nn

import attnspec

PAD = 0


def batch_loss(model, src, tgt):
    tgt_in, tgt_out = tgt[:, :-1], tgt[:, 1:]
    logits = model(src, tgt_in)
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
    return criterion(logits.transpose(1, 2), tgt_out)


offer = attnspec.training(loss=batch_loss)
