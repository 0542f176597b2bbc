"""The entry point: parse, run one command, and turn failures into messages."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn

import upside
from upside.algorithms import CLASS_NAMES
from upside.cli.flags import Parser, add_flags
from upside.core.errors import UpsideError, UsageError, unknown
from upside.core.options import EnvOptions, EvaluationOptions, Options
from upside.store.files import to_json

_ENV = "A Gymnasium id, module:id, or file.py:Name for a class, a factory or an id in that file."


def parsers() -> tuple[Parser, dict[str, Parser]]:
    """Return the main parser, and that of each command."""
    top = Parser(prog="upside", description="Train an agent for a Gymnasium environment.")
    top.epilog = "Start with: upside train CartPole-v1. Each command has its own --help."
    top.add_argument("--version", action="store_true", help="Show the version.")
    subparsers = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        return subparsers.add_parser(name, help=summary, description=summary)

    def add_set(parser: Parser, help: str) -> None:
        parser.add_argument(
            "--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=help
        )

    train = command("train", "Train an agent, save the run and give a verdict.")
    train.lists_settings = True
    train.add_argument("env", metavar="ENV", help=_ENV)
    train.add_argument(
        "--algo", default="ppo", metavar="NAME", help=f"{', '.join(CLASS_NAMES)}. Default: ppo."
    )
    add_set(train, "Change the algorithm's settings.")
    add_flags(train, Options)

    evaluate = command("evaluate", "Score a saved agent on fresh episodes.")
    evaluate.add_argument("run", metavar="RUN", help="A run's folder, or a policy file.")
    evaluate.add_argument("--env", help=f"{_ENV} Default: the run's own.")
    evaluate.add_argument(
        "--encoder", metavar="NAME", help="The policy's own encoder: file.py:Name."
    )
    add_flags(evaluate, EvaluationOptions)

    check = command("check", "Look an environment over, without training.")
    check.add_argument("env", metavar="ENV", help=_ENV)
    add_set(check, "Settings of perception, such as drop_keys.")
    add_flags(check, EnvOptions)

    for parser in subparsers.choices.values():
        parser.add_argument(
            "--json", action="store_true", help="Print the result as one JSON object."
        )
    return top, subparsers.choices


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


def _run(argv: Sequence[str]) -> None:
    top, commands = parsers()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown("command", argv[0], commands)
    arguments, leftovers = top.parse_known_args(argv)
    if leftovers:
        commands.get(arguments.command, top).refuse(leftovers)
    if arguments.command is None:
        print(f"upside {upside.__version__}" if arguments.version else top.format_help().rstrip())
        return
    from upside.cli import commands as implementations  # loads JAX

    with _stdout_to_stderr() if arguments.json else contextlib.nullcontext():
        data, text = getattr(implementations, arguments.command)(arguments)
    if output := to_json(data) if arguments.json else text:
        print(output)


def run(argv: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        _run(argv)
    except (UpsideError, OSError, KeyboardInterrupt) as error:
        if error.__cause__ is not None:  # the user's own code raised
            traceback.print_exception(error.__cause__)
        stopped = isinstance(error, KeyboardInterrupt)
        message = "Interrupted." if stopped else f"error: {error}"
        print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 130 if stopped else 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    sys.exit(run(sys.argv[1:]))
