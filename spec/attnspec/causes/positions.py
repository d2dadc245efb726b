"""Causes in the positional encoding."""

from functools import partial

import numpy as np

from attnspec.causes.cause import Cause
from attnspec.paper.oracle import Array, Map

pe_not_added = Cause(
    "pe-not-added",
    "fault",
    summary="A stack gets no positions of any kind.",
    help="add the positional encoding to the embeddings of every stack.",
    wrong="x = self.embedding(tokens)\nself.positions(x)\n",
    right="x = self.embedding(tokens)\nx = self.positions(x)\n",
)
pe_not_added.deviation("positions", "returns its input with no positions added", add_positions=lambda x, pe: x)

pe_added_twice = Cause(
    "pe-added-twice",
    "fault",
    summary="The positions are added twice, as when both a model and its stack add them.",
    help="add the positional encoding once, to the embeddings.",
    wrong="x = self.encoder(self.positions(x))  # the encoder adds them too",
    right="x = self.encoder(x)",
)

pe_batch_axis = Cause(
    "pe-batch-axis",
    "fault",
    summary="Position is taken along the batch.",
    help="index the table by the sequence axis of the input.",
    wrong="x = x + self.pe[: x.size(0), None]  # x is (B, L, d_model)",
    right="x = x + self.pe[: x.size(1)]",
    defect=True,
)
pe_batch_axis.deviation(
    "positions", "takes position along the batch", add_positions=lambda x, pe: x + pe(len(x))[:, None]
)

pe_learned = Cause(
    "pe-learned",
    "variant",
    summary="Positions are a learned table. The paper tried this too (Table 3, row E).",
    help="to match the paper's base model, add fixed sinusoids.",
    wrong="self.positions = nn.Embedding(max_length, d_model)",
    right='self.register_buffer("pe", sinusoids(max_length, d_model))',
)

pe_concatenated = Cause(
    "pe-concatenated",
    "variant",
    summary="The sines fill one half of the width and the cosines the other, at the paper's frequencies or "
    "tensor2tensor's.",
    help="to match the paper, put sines in the even columns and cosines in the odd ones.",
    wrong="pe = torch.cat([angles.sin(), angles.cos()], dim=-1)",
    right="pe = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)",
)


def _in_halves(angles: Array) -> Array:
    return np.concatenate([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])], axis=-1)


pe_concatenated.deviation("positions", "puts the sines in one half and the cosines in the other", waves=_in_halves)
pe_concatenated.deviation(
    "positions",
    "puts the sines in one half and the cosines in the other, at tensor2tensor's frequencies",
    frequencies=lambda d: 10000.0 ** (-(np.arange(d) // 2) / (d // 2 - 1)),
    waves=_in_halves,
)

pe_exponent = Cause(
    "pe-exponent",
    "fault",
    summary="The sinusoids' exponent is wrong: the index is doubled twice, or a pair's frequencies differ.",
    help="give columns 2i and 2i+1 the same angle, pos / 10000^(2i/d_model).",
    wrong="angles = pos / 10000 ** (2 * torch.arange(0, d_model, 2) / d_model)",
    right="angles = pos / 10000 ** (torch.arange(0, d_model, 2) / d_model)",
)
# Each takes the columns' numbers, and gives d_model times the power of 10000.
WRONG_EXPONENTS: dict[str, Map] = {
    "uses the exponent 4i/d_model": lambda column: 4 * (column // 2),
    "uses the exponent i/d_model": lambda column: column // 2,
    "gives column j the exponent 2j/d_model": lambda column: 2 * column,
    "gives column j the exponent j/d_model": lambda column: column,
}


def _frequencies(exponent: Map, d_model: int) -> Array:
    rates: Array = 10000.0 ** (-exponent(np.arange(d_model)) / d_model)
    return rates


for says, exponent in WRONG_EXPONENTS.items():
    pe_exponent.deviation(
        "positions",
        f"{says}; the paper gives columns 2i and 2i+1 the exponent 2i/d_model",
        frequencies=partial(_frequencies, exponent),
    )

pe_base = Cause(
    "pe-base",
    "fault",
    summary="The sinusoids' base is not 10000.",
    help="use 10000 as the base of the wavelengths.",
    wrong="angles = pos / 1000 ** (torch.arange(0, d_model, 2) / d_model)",
    right="angles = pos / 10000 ** (torch.arange(0, d_model, 2) / d_model)",
)
pe_base.family(
    "positions",
    lambda base: (
        f"uses the base {float(f'{base:.3g}'):.0f}, not 10000",
        {"frequencies": lambda d: base ** (-2 * (np.arange(d) // 2) / d)},
    ),
    low=2,
    high=1e10,
)

pe_not_buffer = Cause(
    "pe-not-buffer",
    "hazard",
    summary="The position table is a plain attribute, so .to() leaves it on its old device and type.",
    help="keep the table with register_buffer.",
    wrong="self.pe = pe",
    right='self.register_buffer("pe", pe, persistent=False)',
)

pe_odd_width = Cause(
    "pe-odd-width",
    "hazard",
    summary="The sinusoids raise when d_model is odd.",
    help="give the cosines one column fewer when d_model is odd, or refuse odd widths.",
    wrong="pe[:, 1::2] = angles.cos()",
    right="pe[:, 1::2] = angles[:, : d_model // 2].cos()",
)
