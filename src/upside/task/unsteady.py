"""Variables that say nothing about a task, since each process has other values in them."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

_CLOCKS = "time time_ns perf_counter monotonic ctime strftime now utcnow today"
_PROCESS = "getpid gethostname mkdtemp mkstemp TemporaryDirectory"
_CHANCE = "random default_rng urandom uuid1 uuid4 token_hex"
_SOURCES = frozenset(f"{_CLOCKS} {_PROCESS} {_CHANCE}".split())
_GROWING = ("append", "appendleft", "extend", "add", "setdefault")


def unsteady_names(file: str) -> frozenset[str]:
    """Return the variables that come from the clock or from chance, or that methods write."""
    try:
        return _unsteady(Path(file).read_bytes())
    except OSError, SyntaxError, ValueError:
        return frozenset()


@functools.lru_cache(maxsize=64)
def _unsteady(source: bytes) -> frozenset[str]:
    tree, names = ast.parse(source), set[str]()
    for node in _run_on_import(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            calls = (each.func for each in ast.walk(node.value) if isinstance(each, ast.Call))
            if _names(node.value) & names or any(_names(call) & _SOURCES for call in calls):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names = names.union(*map(_names, targets))
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return frozenset(names.union(*(_written(node) for each in classes for node in ast.walk(each))))


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.expr):
            yield child
            yield from _run_on_import(child)


def _written(node: ast.AST) -> set[str]:
    match node:
        case ast.Global(names):
            return set(names)
        case ast.Attribute(ast.Name("self"), ctx=ast.Store()):
            return set()
        case ast.Attribute(ctx=ast.Store()):
            return _holders(node)
        case ast.Subscript(container, ctx=ast.Store()):
            return _holders(container)
        case ast.Call(ast.Attribute(container, method)) if method in _GROWING:
            return _holders(container)
    return set()


def _holders(node: ast.AST) -> set[str]:
    """Return a and b, of a.b[c]."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(holder, name):
            return {name} | _holders(holder)
        case ast.Subscript(holder):
            return _holders(holder)
    return set()


def _names(tree: ast.AST) -> set[str]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}
