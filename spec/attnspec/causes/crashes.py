"""Causes of a run that raises, now or at another size."""

from attnspec.causes.cause import Cause

view_after_transpose = Cause(
    "view-after-transpose",
    "fault",
    summary="view is called on a tensor that is not contiguous, and raises.",
    help="use reshape, or call contiguous() before view.",
    wrong="out = heads.transpose(1, 2).view(B, L, h * d_v)",
    right="out = heads.transpose(1, 2).reshape(B, L, h * d_v)",
    defect=True,
)

return_missing = Cause(
    "return-missing",
    "fault",
    summary="A module's `forward` computes its result and does not return it.",
    help="end `forward` with a `return` of its result.",
    wrong="x = self.norm(x + self.ffn(x))",
    right="return self.norm(x + self.ffn(x))",
    defect=True,
)

dk_dv_confused = Cause(
    "dk-dv-confused",
    "fault",
    summary="The attention takes both d_k and d_v, and fails when they differ.",
    help="size Q and K by d_k, and V and the concatenation by d_v.",
    wrong="v = self.w_v(x).view(B, L, h, d_k)",
    right="v = self.w_v(x).view(B, L, h, d_v)",
    defect=True,
)

length_hard_coded = Cause(
    "length-hard-coded",
    "hazard",
    summary="The code works at one sequence length only.",
    help="read the length from the input.",
    wrong="x = x + self.pe",
    right="x = x + self.pe[: x.size(1)]",
)

device_hard_coded = Cause(
    "device-hard-coded",
    "hazard",
    summary="A tensor is made on a fixed device, whatever the input's is.",
    help="make the tensor on the input's device.",
    wrong="mask = torch.ones(L, L).tril().cuda()",
    right="mask = torch.ones(L, L, device=x.device).tril()",
)
