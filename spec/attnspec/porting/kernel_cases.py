"""What a kernel supports, and the sizes and masks on which it is then tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from attnspec.paper.oracle import Array, causal
from attnspec.paper.tolerance import BITS
from attnspec.porting.cases import padded

MASKS = ("none", "causal", "padding", "any")
WIDTHS = (16, 64, 24, 128, 32)
LONGEST = 1025
SHORT = 129  # causes are sought on cases up to this length
LENGTHS = (17, 1, 2, 3, 7, 15, 16, *(2**power + step for power in range(5, 11) for step in (-1, 0, 1)))
UNEQUAL = ((5, 17), (17, 5), (1, 129), (65, 33), (33, 257), (1, 1025))  # (L_q, L_k)


@dataclass(frozen=True)
class Support:
    """The inputs that a kernel takes. No others are tried."""

    heads: int | None = None  # None: any number
    widths: Sequence[int] | None = None  # of one head; None: any
    masks: Sequence[str] = MASKS  # for "none" the mask is None
    max_length: int = LONGEST
    cross: bool = True  # whether L_q may differ from L_k
    causal: bool = False  # whether it hides later keys by itself; L_q is then L_k
    value_width: int | None = None  # None: as wide as the keys
    dtypes: Sequence[str] | None = None  # all are tried unless --dtype picks one; None: any, and float32 by default

    def __post_init__(self) -> None:
        if isinstance(self.masks, str) or not self.masks or not set(self.masks) <= set(MASKS):
            raise ValueError(f"masks is {self.masks!r}, but should list some of {MASKS}")
        if self.dtypes is not None and not (self.dtypes and set(self.dtypes) <= BITS.keys()):
            raise ValueError(f"dtypes is {self.dtypes!r}, but should list some of {tuple(BITS)}")
        if self.widths is not None and not (isinstance(self.widths, Sequence) and self.widths):
            raise ValueError(f"widths is {self.widths!r}, but should list head widths, as in (64, 128)")
        sizes = (*(self.widths or ()), *(size for size in (self.heads, self.value_width) if size is not None))
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError("heads and widths should be positive whole numbers")
        if self.max_length < 2:
            raise ValueError(f"max_length is {self.max_length}, but attention needs two keys to show anything")

    @property
    def takes_masks(self) -> bool:
        return set(self.masks) != {"none"}

    @property
    def unequal(self) -> bool:
        return self.cross and not self.causal

    def __str__(self) -> str:
        widths = ", ".join(map(str, self.widths or sorted(WIDTHS)))
        return f"head widths {widths}; lengths up to {min(self.max_length, LONGEST)}; masks {', '.join(self.masks)}"


@dataclass(frozen=True)
class Trial:
    l_q: int
    l_k: int
    width: int
    masking: str
    heads: int | None

    def __str__(self) -> str:
        return f"L_q={self.l_q}, L_k={self.l_k}, d_k={self.width}, mask {self.masking}"

    @property
    def short(self) -> bool:
        return max(self.l_q, self.l_k) <= SHORT

    @property
    def batch(self) -> int:
        return 2 if self.short else 1

    @property
    def h(self) -> int:
        """With two heads √d_model would be √2·√d_k, and with four √h would be a whole number."""
        return self.heads or (3 if self.short else 1)

    @property
    def lengths(self) -> list[int]:
        """The number of real keys in each sample, when there is padding."""
        return [max(1, self.l_k * 2 // 3), self.l_k][: self.batch]

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.l_q, self.l_k, self.width, MASKS.index(self.masking)])

    def mask(self) -> Array:
        """(B, 1, L_q, L_k). Every query sees the first key, so no row is empty."""
        if self.masking == "padding":
            return padded(self.l_q, self.l_k, *self.lengths)
        mask = np.ones((self.batch, 1, self.l_q, self.l_k), bool)
        if self.masking == "causal":
            mask &= causal(self.l_q)
        if self.masking == "any":
            mask[..., 1:] = self.random().random(mask[..., 1:].shape) < 0.5
        return mask

    def edges(self) -> list[int]:
        """The keys that a kernel is likeliest to lose or to leak."""
        last = self.l_k - 1
        if self.masking == "padding":
            return sorted({self.lengths[0] - 1, min(self.lengths[0], last)})
        return sorted({2 ** (last // 2).bit_length() // 2, last}) if self.short else [last]


def trials(support: Support) -> Iterator[Trial]:
    """Every width with every mask at two lengths. The other lengths take the widths in turn."""
    widths, longest = support.widths or WIDTHS, min(support.max_length, LONGEST)
    lengths = [(n, n) for n in dict.fromkeys(min(n, longest) for n in LENGTHS)]
    lengths += [pair for pair in UNEQUAL if support.unequal and max(pair) <= longest]
    for (i, (l_q, l_k)), (j, masking) in product(enumerate(lengths), enumerate(support.masks)):
        if masking != "causal" or l_q == l_k:  # otherwise correct kernels align it in two ways
            for width in widths if i == 0 or l_q == l_k == 65 else [widths[(i + j) % len(widths)]]:
                yield Trial(l_q, l_k, width, masking, support.heads)
