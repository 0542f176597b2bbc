"""Errors that name their cause."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UpsideError(Exception):
    """A failure that the message explains in full."""


class UsageError(UpsideError, ValueError):
    """Something that was asked for cannot be done as given."""


class Damaged(UsageError):
    """A file of ours cannot be understood."""


class EnvironmentFault(UpsideError, RuntimeError):
    """The environment raised, died, or broke Gymnasium's contract."""


class Diverged(UpsideError, FloatingPointError):
    """Learning produced numbers that are not finite."""

    def __str__(self) -> str:
        return "learning diverged: the network's numbers are not finite. Lower the learning_rate."


class UpsideWarning(UserWarning):
    """Something to know about a result, which the message explains in full."""


class OutOfRange(UpsideWarning):
    """An agent was asked for something outside what it has seen."""


def unknown(kind: str, name: str, known: Iterable[str], otherwise: str = "") -> UsageError:
    """Build the one-line error for a mistyped name, with the nearest match."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        advice = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        advice = otherwise or f"Choose from: {', '.join(by_lower_case.values())}."
    return UsageError(f"unknown {kind} {name!r}. {advice}")


def missing_extra(extra: str, needed_by: str) -> UsageError:
    """Build the error that gives the install command for an extra."""
    return UsageError(
        f'{needed_by} needs the {extra} extra. In Upside\'s folder, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(extra, needed_by) from error
