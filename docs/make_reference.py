"""Writes reference.md from the code: python docs/make_reference.py"""

import argparse
import inspect
from pathlib import Path

import upside
from upside.cli.flags import settings_sections
from upside.cli.parsers import parsers

PAGE = Path(__file__).with_name("reference.md")
FUNCTIONS = (
    "train resume load evaluate sweep watch export record compare tune resume_study write_report"
)
HEAD = """# Reference

`docs/make_reference.py` writes this page from the code. It lists the [commands](#commands), the
[settings](#settings) and the [Python functions](#python). A function's options have the names of
its command's flags, with `_` for `-`."""


def table(title, rows):
    lines = (f"| `{name}` | {text} |" for name, text in rows.items())
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *lines])


def arguments(parser):
    return {
        " ".join(filter(None, [", ".join(action.option_strings), action.metavar])): action.help
        for action in parser._actions
        if action.default != argparse.SUPPRESS or action.dest != "help"
    }


def commands():
    for name, parser in parsers()[1].items():
        yield from (f"### upside {name}", parser.description, table("Argument", arguments(parser)))


def settings():
    for title, summary, rows in settings_sections():
        yield from (f"### {title}", summary, table("Default", rows))


def functions():
    members = {f"upside.{name}": getattr(upside, name) for name in FUNCTIONS.split()}
    members |= {f"agent.{name}": getattr(upside.Agent, name) for name in ("reset", "act", "save")}
    for name, function in members.items():
        given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in given])
        yield f"```text\n{name}{signature}\n\n{inspect.getdoc(function)}\n```"


def page():
    parts = [
        HEAD,
        "## Commands",
        *commands(),
        "## Settings",
        *settings(),
        "## Python",
        *functions(),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
