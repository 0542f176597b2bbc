"""Flags and help made from the settings dataclasses, and the text that users give for them."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import json
import re
import textwrap
import typing
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

from upside import algorithms
from upside.core.errors import UsageError, unknown
from upside.core.nesting import too_deep
from upside.core.settings import Settings, field_types, shown

Result = tuple[dict[str, Any], str]  # of a command: as data for --json, and as text
_SHORT_FLAGS = {"start_from": "--from", "algorithm": "--algo"}


class Parser(argparse.ArgumentParser):
    """Raises one-line errors, and lists the algorithms' settings after its help if asked to."""

    lists_settings = False

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -4.8e5 is no flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")

    def format_help(self) -> str:
        return super().format_help() + (settings_help() if self.lists_settings else "")

    def refuse(self, leftovers: list[str]) -> NoReturn:
        if leftovers[0].startswith("--"):
            flag = leftovers[0].partition("=")[0]
            raise unknown("option", flag, self._option_string_actions, f"See: {self.prog} --help")
        self.error(f"unexpected argument {leftovers[0]!r}")


def add_flags(parser: Parser, options: type[Settings], without: tuple[str, ...] = ()) -> None:
    """Add a flag for each field. One that is not given stays out of the namespace."""
    inherited = {field.name for field in dataclasses.fields(options.__mro__[1])}
    for field in sorted(dataclasses.fields(options), key=lambda field: field.name in inherited):
        if field.name in without:
            continue
        kind, help = field_types(options)[field.name], field.metadata["help"]
        kind = (typing.get_args(kind) or (kind,))[0]
        how: dict[str, Any] = {"metavar": {int: "N", float: "X", str: "PATH"}.get(kind, "NAME")}
        how["metavar"] = "ADDRESS" if field.name == "ray" else how["metavar"]
        if kind is bool:
            how = {
                "action": "store_true" if field.default is False else argparse.BooleanOptionalAction
            }
        elif typing.get_origin(kind) is dict:
            how = {"metavar": "NAME=VALUE", "nargs": "+", "action": "extend"}
        elif field.default is not None:
            help += f" Default: {shown(field.default)}."
        flag = _SHORT_FLAGS.get(field.name, f"--{field.name.replace('_', '-')}")
        parser.add_argument(flag, dest=field.name, default=argparse.SUPPRESS, help=help, **how)


def given(arguments: argparse.Namespace, options: type[Settings]) -> dict[str, Any]:
    """Return the fields whose flags were given."""
    values = {
        name: value for name, value in vars(arguments).items() if name in field_types(options)
    }
    if "env_kwargs" in values:
        values["env_kwargs"] = keyword_arguments(values["env_kwargs"])
    if "desired" in values:
        values["desired"] = pairs(values["desired"], "--desired", as_typed=True)
    return values


def pairs(items: Iterable[str], flag: str, as_typed: bool = False) -> dict[str, Any]:
    result = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not (equals and name):
            raise UsageError(f"{flag} takes name=value, not {item!r}")
        result[name if as_typed else name.strip().replace("-", "_")] = value
    return result


def _literal(text: str) -> Any:
    """Read JSON or a Python literal. Anything else is text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except RecursionError, MemoryError:  # the second is how Python's parser overflows
            raise too_deep("a value of --env-kwargs") from None
        except (ValueError, TypeError, SyntaxError) as error:
            if "too many nested" in str(error):
                raise too_deep("a value of --env-kwargs") from None
    return text


def keyword_arguments(items: list[str]) -> dict[str, Any]:
    """Read name=value pairs, or one JSON object."""
    if len(items) == 1 and isinstance(whole := _literal(items[0]), dict):
        return whole
    return {name: _literal(text) for name, text in pairs(items, "--env-kwargs").items()}


def setting_rows(settings: type[Settings]) -> dict[str, str]:
    """Return "name=default" and the help for each setting."""
    rows = {}
    for field in dataclasses.fields(settings):
        kind, help = field_types(settings)[field.name], field.metadata["help"]
        if typing.get_origin(kind) is Literal:
            help += f" ({', '.join(typing.get_args(kind))})"
        rows[f"{field.name}={shown(field.default)}"] = help
    return rows


def settings_sections() -> list[tuple[str, str, dict[str, str]]]:
    """Return a title, a summary and rows: for the settings that all share, then for each one."""
    kinds = [algorithms.named(name) for name in algorithms.CLASS_NAMES]
    tables = [setting_rows(kind) for kind in kinds]
    shared = {row: help for row, help in tables[0].items() if all(row in t for t in tables)}
    sections = [("all algorithms", "", shared)]
    for kind, table in zip(kinds, tables, strict=True):
        summary = f"{kind.__doc__} {kind.default_steps:,} steps by default."
        sections.append((kind.name, summary, {k: v for k, v in table.items() if k not in shared}))
    return sections


def settings_help() -> str:
    lines = []
    for title, summary, rows in settings_sections():
        lines += [
            "",
            f"settings of {title}, for --set:",
            *textwrap.wrap(summary, 100, initial_indent="  ", subsequent_indent="  "),
        ]
        for row, help in rows.items():
            lines += textwrap.wrap(
                help, 100, initial_indent=f"    {row:<27} ", subsequent_indent=" " * 32
            )
    return "\n".join(lines) + "\n"
