"""The errors that pyrl shows to its user, and helpers for wording them."""

import difflib
import signal
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


class PyrlError(Exception):
    """An error whose message is complete without a traceback."""

    exit_status = 1


class InputError(PyrlError):
    """The user's input is wrong. The message says what, where, and how to fix it."""

    exit_status = 2


class RunError(PyrlError):
    """The input was accepted, but the work failed."""


class Stopped(BaseException):
    """A signal asked the run to stop. Like KeyboardInterrupt, `except Exception` lets it pass."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.args[0]).name}."


class Problems:
    """Gathers input errors, so that the user can fix them all in one go."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self._messages:
            self._messages.append(message)

    @contextmanager
    def gather(self) -> Iterator[None]:
        """Note an InputError raised in the block, and carry on after it."""
        try:
            yield
        except _SeveralProblems as several:
            for message in several.messages:
                self.add(message)
        except InputError as error:
            self.add(str(error))

    def raise_if_any(self) -> None:
        if len(self._messages) == 1:
            raise InputError(self._messages[0])
        if self._messages:
            raise _SeveralProblems(self._messages)


class _SeveralProblems(InputError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n  - ".join([f"{len(self.messages)} problems:", *self.messages])


@contextmanager
def blaming_user_classes(kind: type[PyrlError]) -> Iterator[None]:
    """An exception in a user's subclass of one of ours becomes a `kind` that names the class and line."""
    try:
        yield
    except PyrlError:
        raise
    except Exception as error:
        frames = [
            (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _user_class(frame)
        ]
        if not frames:
            raise
        # Rather a method that the user wrote than one that their class inherits.
        written = [(frame, line) for frame, line in frames if _is_written_by_user(frame)]
        frame, line = (written or frames)[-1]
        raise kind(
            f"{_user_class(frame)}.{frame.f_code.co_name} raised {type(error).__name__}: "
            f"{str(error).rstrip('.')} ({frame.f_code.co_filename}, line {line}). "
            "--debug shows the traceback."
        ) from error


def _user_class(frame: FrameType) -> str | None:
    owner = type(frame.f_locals["self"]) if "self" in frame.f_locals else frame.f_locals.get("cls")
    if isinstance(owner, type) and not _is_ours(owner.__module__):
        return owner.__name__ if any(_is_ours(base.__module__) for base in owner.__mro__) else None
    return None


def _is_written_by_user(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("pyrl", "torch", "pydantic")


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "pyrl"


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that names the valid spelling nearest to `name`, or else lists them all."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it."
