"""Run the user's code so that it changes no file outside a scratch folder. Importing this does not import torch.

`kernel` makes Linux refuse every other write. `file_calls` sends Python's writes to the `view`, so that honest code
still runs. Where the kernel cannot enforce, `backstop` refuses what Python can see. docs/confinement.md has the limits.
"""

from attnspec.confinement.process import confine_process, ready_to_confine
from attnspec.confinement.refusals import may_be_refusal
from attnspec.confinement.state import is_confined
from attnspec.confinement.thread import ConfinedThread
from attnspec.confinement.view import uses_real_paths

__all__ = ["ConfinedThread", "confine_process", "is_confined", "may_be_refusal", "ready_to_confine", "uses_real_paths"]
