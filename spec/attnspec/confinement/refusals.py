"""Tell the errors that confinement may have caused from those that are the code's own."""

import traceback
from collections.abc import Iterator

# By the names of their classes, so that none of these packages has to be imported.
_ERRORS = {
    ("builtins", "OSError"),
    ("sqlite3", "Error"),
    ("subprocess", "CalledProcessError"),
    ("safetensors_rust", "SafetensorError"),
    ("safetensors._safetensors_rust", "SafetensorError"),
}
# Torch's C++ reports a file that it cannot open as a RuntimeError. These are the callers of that C++.
_TORCH_WRITERS = (
    "torch.serialization.",
    "torch.jit._serialization.",
    "torch.jit._script.RecursiveScriptModule.save.",
    "torch.jit._script.RecursiveScriptModule._save_for_lite_interpreter.",
    "torch.onnx.",
    "torch.export.pt2_archive.",
    "torch.package.",
    "torch.utils.cpp_extension.",
)


def may_be_refusal(error: BaseException) -> bool:
    """Whether the error, or one that led to it, may come from a file or a process that the code was denied."""
    return any(_is_about_files(each) or _is_from_a_torch_writer(each) for each in chain(error))


def chain(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that led to it."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += [earlier for earlier in (each.__cause__, each.__context__) if earlier is not None]
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions


def _is_about_files(error: BaseException) -> bool:
    return any((kind.__module__, kind.__name__) in _ERRORS for kind in type(error).__mro__)


def _is_from_a_torch_writer(error: BaseException) -> bool:
    """The innermost frame decides, since an exporter also runs the model, whose errors are its own."""
    if not isinstance(error, RuntimeError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}." for frame in frames]
    callers = [name for name in names if not name.startswith(f"{__package__}.")]
    return bool(callers) and callers[-1].startswith(_TORCH_WRITERS)
