"""The entry point: parse, run one command, and turn failures into messages."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import upside
from upside.core.errors import UpsideError, UpsideWarning, UsageError, unknown
from upside.core.machine import explaining_memory_errors
from upside.training.interrupts import INTERRUPTED, exit_at_once, orderly_termination

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep whatever an environment prints, from Python, C or a worker, out of the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _show_warning(otherwise: Callable[..., None], message: Any, *details: Any) -> None:
    if isinstance(message, UpsideWarning):
        print(f"warning: {message}", file=sys.stderr)
    else:
        otherwise(message, *details)


def _run(argv: Sequence[str]) -> None:
    # These take a moment to import, and `main` must first be ready for Ctrl-C.
    from upside.cli.parsers import parsers
    from upside.storage.files import to_json
    from upside.storage.folder import release_unused_folders

    top, commands = parsers()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown("command", argv[0], commands)
    arguments, leftovers = top.parse_known_args(argv)
    if leftovers:
        commands.get(arguments.command, top).refuse(leftovers)
    if arguments.command is None:
        print(f"upside {upside.__version__}" if arguments.version else top.format_help().rstrip())
        return
    # Only now is JAX loaded.
    module = "studies" if arguments.command in ("compare", "tune", "report") else "commands"
    implementations = importlib.import_module(f"upside.cli.{module}")
    with (
        contextlib.ExitStack() as stack,
        orderly_termination(),
        _stdout_to_stderr() if arguments.json else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        stack.callback(release_unused_folders)
        warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)
        data, text = getattr(implementations, arguments.command)(arguments)
    if output := to_json(data) if arguments.json else text:
        print(output)
    if data.get("problems"):
        raise UpsideError("some runs have no score. Repeat the command to try them again.")


def run(argv: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        with explaining_memory_errors():
            _run(argv)
    except (UpsideError, OSError, KeyboardInterrupt) as error:
        if error.__cause__ is not None:  # the user's own code raised
            traceback.print_exception(error.__cause__)
        stopped = isinstance(error, KeyboardInterrupt)
        message = "Interrupted." if stopped else f"error: {error}"
        print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return INTERRUPTED if stopped else 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> NoReturn:
    # Until a command is under way there is nothing to save, and an import cannot safely be unwound.
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, exit_at_once)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    # Loading JAX and tracing make a million lasting objects, which collections would walk in vain.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    arguments, sys.argv = sys.argv[1:], sys.argv[:1]  # an environment may parse flags of its own
    status = run(arguments)
    gc.freeze()
    sys.exit(status)
