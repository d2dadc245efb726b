"""A class's work, from a folder or from a course system's export. Importing this does not import torch.

`archives` unpacks within limits, `exports` says which files are whose, and `staging` gives each submission a folder
of its own in the scratch area, so that no check can take in another student's file.
"""

from attnspec.submissions.staging import Submission, staged

__all__ = ["Submission", "staged"]
