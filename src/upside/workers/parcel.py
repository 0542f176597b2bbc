"""An environment packed for another process, so that it is there what it is here."""

from __future__ import annotations

import copy
import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle

from upside.core.errors import EnvironmentFault, UsageError
from upside.core.options import EnvOptions
from upside.envs.loading import import_folders, load_module, split
from upside.envs.source import PortableId, resolve
from upside.inspection.contents import digest
from upside.inspection.variables import Name, Original, align, is_users

_unpacked: dict[str, tempfile.TemporaryDirectory[str]] = {}


class Parcel(NamedTuple):
    place: str  # the file or module that names the environment, if one does
    pickled: bytes  # its name there, or else the object; its registration; its options
    originals: dict[Name, Original]
    arguments: list[str]  # of the program
    files: dict[str, bytes]  # the user's modules, for a machine that lacks them
    folders: list[str]  # among the files, from which they are imported

    @classmethod
    def of(
        cls,
        env: Any,
        options: EnvOptions,
        registration: PortableId | None,
        originals: dict[Name, Original],
    ) -> Self:
        place, env = split(env) if isinstance(env, str) else ("", env)
        opening = EnvOptions(
            env_kwargs=options.env_kwargs, max_episode_steps=options.max_episode_steps
        )
        try:
            pickled = cloudpickle.dumps((env, registration, opening))
        except Exception as error:
            raise UsageError(
                f"it cannot be sent to another process ({error}). Give it as file.py:Name"
            ) from None
        return cls(place, pickled, originals, list(sys.argv), {}, [])

    def with_files(self) -> Self:
        """Add the user's modules that lie in the same project as the environment's own."""
        paths = {
            name: Path(file).resolve()
            for name, module in list(sys.modules.items())
            if (file := getattr(module, "__dict__", {}).get("__file__"))
            and file.endswith(".py")
            and name != "__main__"
            and is_users(name)
        }
        reached = {name.module for name in self.originals} & paths.keys()
        folders = [_import_folder(name, paths[name]) for name in sorted(reached)]
        in_file = self.place.endswith(".py")
        folders += map(Path, import_folders(self.place)[:2]) if in_file else [Path.cwd()]
        root = os.path.commonpath(folders)
        files = {
            os.path.relpath(path, root): path.read_bytes()
            for name, path in paths.items()
            if _import_folder(name, path) in folders
        }
        return self._replace(
            place=os.path.relpath(self.place, root) if in_file else self.place,
            files=files,
            folders=[os.path.relpath(folder, root) for folder in dict.fromkeys(folders)],
        )

    def unpack(self) -> tuple[Any, EnvOptions]:
        """Return the environment, once its modules hold here what they held for the sender."""
        sys.argv, place = list(self.arguments), self.place
        if self.files:
            root = self._written()
            place = os.path.normpath(os.path.join(root, place)) if place.endswith(".py") else place
        if place:
            load_module(place)
        env, _, options = pickle.loads(self.pickled)
        if name := align(self.originals):
            raise EnvironmentFault(f"{name} has another value there, and cannot be sent")
        return f"{place}:{env}" if place else env, options

    def maker(self) -> Callable[[], Any]:
        source = resolve(*self.unpack())
        return source.make or functools.partial(copy.deepcopy, source.instance)

    def _written(self) -> str:
        key = digest(pickle.dumps(self.files))
        if key not in _unpacked:
            _unpacked[key] = tempfile.TemporaryDirectory(prefix="upside-")
            for name, source in self.files.items():
                path = Path(_unpacked[key].name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source)
            root = _unpacked[key].name
            sys.path[:0] = [os.path.normpath(os.path.join(root, each)) for each in self.folders]
        return _unpacked[key].name


def _import_folder(module: str, path: Path) -> Path:
    return path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]


def remove_unpacked() -> None:
    while _unpacked:
        _unpacked.popitem()[1].cleanup()
