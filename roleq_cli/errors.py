"""The one family of errors that the library raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class RoleqError(Exception):
    """A job could not be done. The message is one line, meant for the user."""


class BadFileError(RoleqError):
    """A file can be read, but is damaged or is not what it should be."""


class PromptError(RoleqError):
    """One prompt cannot be answered, though the model can go on with another."""


class MissingRolesError(RoleqError):
    """Some matrices have no role. `starter` is a roles file that lists them."""

    def __init__(self, message: str, starter: str) -> None:
        super().__init__(message)
        self.starter = starter


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put `subject` before the message of any error that the block raises."""
    try:
        yield
    except RoleqError as error:
        error.args = (f"{subject} {error}",)
        raise


@contextmanager
def os_errors(path: object) -> Iterator[None]:
    """Turn the system's errors into ours, naming `path` if they name no file."""
    try:
        yield
    except OSError as error:
        raise RoleqError(f"{error.filename or path}: {error.strerror or error}.") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def library_errors(subject: str) -> Iterator[None]:
    """Libraries such as transformers raise errors of every kind for a file that they cannot use."""
    try:
        yield
    except RoleqError, MemoryError:
        raise
    except Exception as error:
        raise RoleqError(f"{subject}: {one_line(error)}") from error
