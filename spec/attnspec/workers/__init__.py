"""Run each target in a process of its own, within limits. Importing this does not import torch."""

from attnspec.workers.child import Script
from attnspec.workers.job import Limits
from attnspec.workers.outcome import Stopped
from attnspec.workers.pool import check_all, isolated, kept_loaded, may_be_large, run_script

__all__ = ["Limits", "Script", "Stopped", "check_all", "isolated", "kept_loaded", "may_be_large", "run_script"]
