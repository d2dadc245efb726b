"""Causes in a model's parameters, gradients, state and two modes."""

from attnspec.causes.cause import Cause

parameters_unregistered = Cause(
    "parameters-unregistered",
    "fault",
    summary="Weights are kept in a plain list, or built inside forward, so they are never trained or saved.",
    help="build modules in __init__, and keep lists of them in nn.ModuleList.",
    wrong="self.layers = [EncoderLayer(d_model) for _ in range(N)]",
    right="self.layers = nn.ModuleList(EncoderLayer(d_model) for _ in range(N))",
    defect=True,
)

parameters_unused = Cause(
    "parameters-unused",
    "fault",
    summary="Some parameters get no gradient, and no other cause explains it.",
    help="use these parameters in forward, or remove them.",
    wrong="self.norm = nn.LayerNorm(d_model)\n...\nreturn x\n",
    right="self.norm = nn.LayerNorm(d_model)\n...\nreturn self.norm(x)\n",
)

prototype_kept = Cause(
    "prototype-kept",
    "hazard",
    summary="A module that is only copied stays registered: it swells checkpoints, and DistributedDataParallel raises.",
    help="keep the original in a local variable, not in an attribute.",
    wrong="self.layer = EncoderLayer(d_model, h)\nself.layers = clones(self.layer, N)\n",
    right="layer = EncoderLayer(d_model, h)\nself.layers = clones(layer, N)\n",
)

gradient_cut = Cause(
    "gradient-cut",
    "fault",
    summary="detach or .data cuts the gradient's path.",
    help="keep the tensor in the graph: remove the detach, .data or no_grad.",
    wrong="out = weights.detach() @ v",
    right="out = weights @ v",
)

dropout_in_eval = Cause(
    "dropout-in-eval",
    "fault",
    summary="Dropout stays on in evaluation, even if its default rate is 0.",
    help="make dropout follow self.training, as nn.Dropout does.",
    wrong="x = F.dropout(x, self.p)",
    right="x = F.dropout(x, self.p, training=self.training)",
    defect=True,
)

dropout_stuck_off = Cause(
    "dropout-stuck-off",
    "fault",
    summary="One evaluation turns dropout off for good.",
    help="choose the rate on each call, and leave the stored one alone.",
    wrong="if not self.training:\n    self.p = 0.0\n",
    right="p = self.p if self.training else 0.0",
)

state_mutated = Cause(
    "state-mutated",
    "fault",
    summary="A call changes its input or a buffer, and so changes later calls.",
    help="compute a new tensor instead of writing in place.",
    wrong="x += self.pe[:L]",
    right="x = x + self.pe[:L]",
)
