"""The commands and their arguments."""

from __future__ import annotations

from upside.algorithms import CLASS_NAMES
from upside.cli.flags import Parser, add_flags
from upside.core.options import (
    EnvOptions,
    EvaluationOptions,
    Options,
    PlayOptions,
    ResumeOptions,
    StudyOptions,
    TuneOptions,
    WatchOptions,
)

_ENV = "A Gymnasium id, module:id, or file.py:Name for a class, a factory or an id in that file."
_ALGORITHM = f"auto, {', '.join(CLASS_NAMES)}, or your own as file.py:Class."


def _add_set(parser: Parser, help: str) -> None:
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=help
    )


def _add_reopening(parser: Parser, encoder: bool = True) -> None:
    parser.add_argument("--env", help=f"{_ENV} Default: the run's own.")
    if encoder:
        parser.add_argument(
            "--encoder", metavar="NAME", help="The policy's own encoder: file.py:Name."
        )
        parser.add_argument(
            "--algo", metavar="NAME", help="The run's own algorithm: file.py:Class."
        )


def _add_agent(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder, or a policy file.")
    _add_reopening(parser)


def train(parser: Parser) -> None:
    """Train an agent, save the run and give a verdict."""
    parser.lists_settings = True
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help=f"{_ENV} Optional with --data or --from."
    )
    parser.add_argument("--algo", metavar="NAME", help=f"{_ALGORITHM} Default: auto.")
    _add_set(parser, "Change the algorithm's settings.")
    parser.add_argument(
        "--seeds", metavar="N", help="Train this many seeds at once, from --seed up."
    )
    add_flags(parser, Options)


def compare(parser: Parser) -> None:
    """Train algorithms on several seeds with one budget, say which is best, and write a report."""
    parser.add_argument("env", metavar="ENV", help=_ENV)
    parser.add_argument(
        "--algos",
        nargs="+",
        metavar="NAMES",
        help="Such as ppo,dqn,ppo:gamma=0.9:n_steps=64,file.py:Class. "
        "Default: one that fits from each family.",
    )
    _add_set(parser, "Change the settings of every algorithm.")
    add_flags(parser, StudyOptions, without=("preset",))


def tune(parser: Parser) -> None:
    """Search an algorithm's settings, and write the best as a preset file."""
    parser.add_argument("env", metavar="ENV", help=_ENV)
    parser.add_argument("--algo", default="ppo", metavar="NAME", help=f"{_ALGORITHM} Default: ppo.")
    _add_set(parser, "Fix settings, which are then not searched.")
    add_flags(
        parser, TuneOptions, without=("preset", "until", "baseline", "tensorboard", "start_from")
    )


def report(parser: Parser) -> None:
    """Write one HTML page about a run or a study, with its plots and a CSV."""
    parser.add_argument("run", metavar="FOLDER", help="A run or a study.")
    parser.add_argument("--out", metavar="PATH", help="The folder to write to. Default: the same.")
    _add_reopening(parser)
    add_flags(parser, EnvOptions)


def resume(parser: Parser) -> None:
    """Go on with a run exactly where it stopped, or extend it."""
    parser.add_argument("run", metavar="RUN", help="The folder of a run or a study.")
    _add_reopening(parser, encoder=False)
    add_flags(parser, ResumeOptions, without=("max_episode_steps",))


def evaluate(parser: Parser) -> None:
    """Score a saved agent on fresh episodes."""
    _add_agent(parser)
    parser.add_argument(
        "--sweep",
        nargs="?",
        const="return",
        metavar="METRIC",
        help="Ask a UDRL agent for a series of returns, or of this info metric.",
    )
    parser.add_argument(
        "--asked", nargs="+", type=float, metavar="X", help="The series. Default: across its range."
    )
    parser.add_argument(
        "--plot", metavar="PATH", help="The sweep's PNG. Default: sweep.png in the run."
    )
    add_flags(parser, EvaluationOptions)


def watch(parser: Parser) -> None:
    """Show an agent in a window, or write a video of it."""
    _add_agent(parser)
    add_flags(parser, WatchOptions, without=("workers",))


def export(parser: Parser) -> None:
    """Write an agent as one ONNX file, checked on real episodes."""
    _add_agent(parser)
    parser.add_argument("--onnx", required=True, metavar="PATH", help="The file to write.")
    add_flags(parser, EnvOptions, without=("workers",))


def record(parser: Parser) -> None:
    """Store episodes of an agent or of your own function as a Minari dataset."""
    parser.add_argument(
        "source", metavar="RUN_OR_ENV", help="A run, or with --policy an environment."
    )
    parser.add_argument(
        "--policy", metavar="NAME", help="A run, or rule(observation, info) as file.py:name."
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="A new folder for the dataset."
    )
    _add_reopening(parser)
    _add_set(parser, "For a function, drop_keys.")
    add_flags(parser, PlayOptions, without=("workers",))


def check(parser: Parser) -> None:
    """Look an environment over, without training."""
    parser.add_argument("env", metavar="ENV", help=_ENV)
    _add_set(parser, "Settings of perception, such as drop_keys.")
    add_flags(parser, EnvOptions)


def parsers() -> tuple[Parser, dict[str, Parser]]:
    """Return the main parser, and that of each command."""
    top = Parser(prog="upside", description="Train an agent for a Gymnasium environment.")
    top.epilog = "Start with: upside train CartPole-v1. Each command has its own --help."
    top.add_argument("--version", action="store_true", help="Show the version.")
    subparsers = top.add_subparsers(dest="command", metavar="COMMAND")
    for command in (train, resume, evaluate, watch, export, record, compare, tune, report, check):
        parser = subparsers.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__
        )
        command(parser)
        parser.add_argument(
            "--json", action="store_true", help="Print the result as one JSON object."
        )
    return top, subparsers.choices
