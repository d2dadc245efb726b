"""Load a user's definitions without running their script. Importing this does not import torch.

`program` opens a target as a `project`, which loads each of its files once. The `runner` takes a file's top level one
statement at a time, under the `work_guard`. A name whose statement did not run holds an `Absent`.
"""

from attnspec.loader.absent import Absent, AbsentError, as_absent_error
from attnspec.loader.errors import LoadError
from attnspec.loader.neighbours import Neighbours
from attnspec.loader.program import Program, load, opened, path_of
from attnspec.loader.sources import Source, cite
from attnspec.loader.targets import expand, find

__all__ = [
    "Absent",
    "AbsentError",
    "LoadError",
    "Neighbours",
    "Program",
    "Source",
    "as_absent_error",
    "cite",
    "expand",
    "find",
    "load",
    "opened",
    "path_of",
]
