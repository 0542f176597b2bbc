"""Importing what "file.py:name" or "module:name" names, as it is on disk now."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from upside.core.errors import EnvironmentFault, UsageError, unknown
from upside.envs.data_files import DataFiles, file_digest
from upside.inspection.contents import digest
from upside.inspection.variables import is_users

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")
_Files = dict[str, tuple[str, str | None]]  # the path and digest of each module


class _Import(NamedTuple):
    module: ModuleType
    folders: list[str]  # that it needs on the path
    files: _Files  # of the modules that it brings, at once or when its functions run
    borrowed: _Files  # of those that it found imported, whose variables the program may have set
    data: dict[str, str | None]  # the digest of each file that they read meanwhile


_imports: dict[str, _Import] = {}


def split(reference: str) -> tuple[str, str]:
    """Split "place:name" into a module or an absolute file, or nothing, and the name."""
    place, _, name = reference.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"say which name in {reference} to use: {reference}:Name")
    return str(Path(place).expanduser().resolve()) if place.endswith(".py") else place, name


def defined_in(module: ModuleType) -> list[str]:
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def load_object(reference: str) -> Any:
    """Return what "file.py:name" or "module:name" names."""
    place, name = split(reference)
    if not place:
        raise UsageError(f"expected file.py:name or module:name, not {reference!r}")
    module = load_module(place)
    if not hasattr(module, name):
        raise unknown(f"name in {os.path.basename(place)}", name, defined_in(module))
    return getattr(module, name)


def load_module(place: str) -> ModuleType:
    """Import a module by name, or a file by path. What has been edited since is imported again."""
    if place.endswith(".py") and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}")
    for name, earlier in list(_imports.items()):
        if _edited(earlier.borrowed.values()):
            for helper in earlier.borrowed:
                sys.modules.pop(helper, None)
            _forget(name)
        elif _edited([*earlier.files.values(), *earlier.data.items()]):
            _forget(name)
    if place not in _imports:
        try:
            _imports[place] = _import(place)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
                raise UsageError(f"there is no module {place!r}. Is it installed?") from None
            raise EnvironmentFault(
                f"importing {place} raised {type(error).__name__}: {error}"
            ) from error
    return _imports[place].module


def file_of(reference: str) -> str | None:
    """Return the file of a reference that has been loaded, if that alone can stand for it."""
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        return place
    module = sys.modules.get(place)
    alone = module and not module.__package__ and place != "__main__" and is_users(place)
    return getattr(module, "__file__", None) if alone else None


def import_folders(place: str) -> list[str]:
    """Return the folders that a file's imports start from."""
    load_module(place)
    return _imports[place].folders


def _edited(files: Iterable[tuple[str, str | None]]) -> bool:
    return any(file_digest(file) != known for file, known in files)


def _forget(place: str) -> None:
    """Drop an import, and the later ones, which may hold on to its modules."""
    places = list(_imports)
    for later in places[places.index(place) :] if place in places else ():
        earlier = _imports.pop(later)
        for name in earlier.files:
            sys.modules.pop(name, None)
        sys.path[:] = [entry for entry in sys.path if not _added(entry, earlier.folders)]
    for kept in _imports.values():
        _add_to_path(kept.folders)


class _Added(str):
    """An entry of `sys.path` that is ours to remove."""


def _added(entry: str, folders: list[str]) -> bool:
    return isinstance(entry, _Added) and entry in folders


def _add_to_path(folders: list[str]) -> None:
    """Add folders after the program's own, and before those of earlier imports."""
    own = [entry for entry in sys.path if not isinstance(entry, _Added)]
    earlier = [e for e in sys.path if isinstance(e, _Added) and e not in folders]
    sys.path[:] = [*own, *(_Added(f) for f in dict.fromkeys(folders) if f not in own), *earlier]
    importlib.invalidate_caches()


def _import(place: str) -> _Import:
    path = Path(place) if place.endswith(".py") else None
    name, folders = _name_and_folders(path) if path else (place, [os.getcwd()])
    _forget_namesakes(folders)
    before, data = set(sys.modules), DataFiles()
    with data.watching(), _without_bytecode(), _own_arguments(place) as without_arguments:
        while True:
            _add_to_path(folders)
            try:
                module = _import_file(path, name) if path else importlib.import_module(name)
                break
            except ModuleNotFoundError as error:
                root = path and _folder_above(path, str(error.name).partition(".")[0])
                if not root or root in folders:
                    raise
                folders.append(root)
                _forget_namesakes(folders, keeping=set(sys.modules) - before)
            except SystemExit:
                if not without_arguments():
                    raise
    brought = filter(is_users, {module.__name__} | set(sys.modules) - before)
    paths = {name: getattr(sys.modules.get(name), "__file__", None) for name in brought}
    files = {name: (file, file_digest(file)) for name, file in paths.items() if file}
    borrowed: _Files = {}
    for name, file in _helpers([file for file, _ in files.values()], folders).items():
        if name not in files and is_users(name):
            (borrowed if name in before else files)[name] = file, file_digest(file)
    return _Import(module, folders, files, borrowed, {file: file_digest(file) for file in data})


def _helpers(files: list[str], folders: list[str]) -> dict[str, str]:
    """Return the modules in these folders that the files import, at any remove."""
    found: dict[str, str] = {}
    for file in files:
        for name in _imported_by(file) - found.keys():
            if helper := _module_file(name, folders):
                found[name] = str(helper)
                files.append(str(helper))
    return found


def _imported_by(file: str) -> set[str]:
    names = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # it may be compiled
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
    return names


def _module_file(name: str, folders: list[str]) -> Path | None:
    stems = (Path(folder, *name.split(".")) for folder in folders)
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return next(filter(os.path.exists, files), None)


def _name_and_folders(path: Path) -> tuple[str, list[str]]:
    """Return a file's name as a module, with as much of its package as its imports need."""
    imports = (n for n in ast.walk(ast.parse(path.read_bytes(), path)) if type(n) is ast.ImportFrom)
    depth = max((node.level for node in imports), default=0)
    while depth and (path.parents[depth] / "__init__.py").exists():
        depth += 1
    name = ".".join(path.with_suffix("").parts[-depth - 1 :])
    project = _folder_above(path, *_PROJECT_MARKS)
    here = os.getcwd() if Path.cwd() in path.parents else None
    return name, list(filter(None, (str(path.parents[depth]), str(path.parent), here, project)))


def _folder_above(path: Path, *names: str) -> str | None:
    """Return the nearest folder that holds one of these. A shared one like /tmp is no project."""
    for folder in path.parents:
        if folder.stat().st_mode & stat.S_ISVTX:
            break
        if any((folder / f"{name}{end}").exists() for name in names for end in ("", ".py")):
            return str(folder)
    return None


def _forget_namesakes(folders: list[str], keeping: Any = ()) -> None:
    """Drop the imports from another project whose modules would hide those in these folders."""
    for place, earlier in list(_imports.items()):
        for name, (file, _) in earlier.files.items():
            ours = _module_file(name, folders)
            if ours and name not in keeping and ours.resolve() != Path(file).resolve():
                _forget(place)


def _import_file(path: Path, name: str) -> ModuleType:
    for known, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        alike = isinstance(file, str) and file.endswith(path.name) and known != "__main__"
        if alike and Path(str(file)).resolve() == path:
            return module
    top, *rest = name.split(".")
    home = path.parents[len(rest) - 1] if rest else path
    if not _leads_to(top, home):
        top = f"upside_file_{digest(str(home))}"  # its own name is taken
        if top not in sys.modules:
            _import_as(top, home)
    return importlib.import_module(".".join([top, *rest]))


def _leads_to(name: str, home: Path) -> bool:
    if name == "__main__" or not name.isidentifier():
        return False
    with contextlib.suppress(ValueError):  # a module that is already there, without a spec
        if found := importlib.util.find_spec(name):
            places = found.submodule_search_locations or [found.origin or ""]
            return any(Path(place).resolve() == home for place in places)
    return False


def _import_as(name: str, home: Path) -> None:
    """Import a file or a package's folder under another name."""
    spec = importlib.util.spec_from_file_location(
        name, home / "__init__.py" if home.is_dir() else home
    )
    assert spec and spec.loader and spec.origin
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if os.path.exists(spec.origin):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


@contextlib.contextmanager
def _without_bytecode() -> Iterator[None]:
    """Python would take its cache for current after an edit within the same second."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


@contextlib.contextmanager
def _own_arguments(place: str) -> Iterator[Any]:
    """Give a function that hides the program's arguments from a file that exits over them."""
    before = sys.argv

    def hide() -> bool:
        any_left, sys.argv = len(sys.argv) > 1, [place]
        return any_left

    try:
        yield hide
    finally:
        sys.argv = before
