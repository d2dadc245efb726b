"""Check code from its outputs alone: plain functions on arrays, and attention kernels in any type.

Nothing here imports torch unless the code under test takes torch tensors.
"""

from attnspec.porting.kernel import attention_kernel, multi_head_kernel
from attnspec.porting.kernel_cases import Support
from attnspec.porting.port import functions

__all__ = ["Support", "attention_kernel", "functions", "multi_head_kernel"]
