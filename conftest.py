"""Settings for the project's own tests in spec/selftest. The clauses have theirs in attnspec.plugin."""

import torch
from hypothesis import settings

torch.set_num_threads(1)  # tiny models are slower on several threads
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
