"""Settings for the project's own tests in spec/selftest. The clauses have theirs in attnspec.plugin."""

import stat

import pytest
import torch
from hypothesis import settings

torch.set_num_threads(1)  # tiny models are slower on several threads
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def tests_are_not_one_project(tmp_path_factory):
    """Mark the tests' common folder as shared, like /tmp, or the loader would search it for each target's relatives."""
    tmp_path_factory.getbasetemp().chmod(stat.S_ISVTX | stat.S_IRWXU)
