"""Reading and writing Minari datasets."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from upside.core.errors import UpsideError, UsageError, import_extra
from upside.datasets.dataset import EPISODE_BYTES, Dataset, LoggedEpisode, require_room
from upside.datasets.keys import TUPLE_ENTRY, escape, renamed, unescape
from upside.storage import files

_HDF5_FILE = "main_data.hdf5"
_HDF5_ARRAY_BYTES = 16_384  # at most, beside its numbers
_MADE_BY_THE_SYSTEM = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


def _minari(module: str) -> Any:
    for package in ("h5py", "PIL"):
        import_extra(package, "data", "A Minari dataset")
    return import_extra(f"minari{module}", "data", "A Minari dataset")


def _storage_class() -> Any:
    return _minari(".dataset.minari_storage").MinariStorage


def _leaves(nested: Any) -> Iterator[Any]:
    """Yield the arrays of a nested batch, or the plain spaces of a nested space."""
    nested = getattr(nested, "spaces", nested)
    if isinstance(nested, dict | tuple):
        for child in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(child)
    else:
        yield nested


def find_dataset(name: str) -> Path | None:
    """Return the metadata file of a dataset's folder, or of an id in Minari's local store."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.search(r"-v\d+$", name):
        folder = _minari(".storage").get_dataset_path(name)
    places = folder / "data" / "metadata.json", folder / "metadata.json"
    return next((place for place in places if place.is_file()), None)


def read_minari(metadata: Path, name: str) -> Dataset:
    with files.reading(metadata):
        # Without both spaces Minari would make the environment that the file names.
        recorded = _storage_class().read_raw_metadata(metadata.parent)
        if not {"observation_space", "action_space"} <= recorded.keys():
            raise UsageError(
                f"{name} does not record its spaces. Write it again with a newer Minari."
            )
        try:
            storage = _storage_class().read(metadata.parent)
            require_room(_declared_bytes(storage), name)
            require_room(_stored_bytes(metadata.with_name(_HDF5_FILE)), name)
            stored = list(storage.get_episodes(range(storage.total_episodes)))
        except ImportError as error:
            raise UsageError(f"reading {name} needs another package: {error}") from None
        except OSError as error:
            raise UsageError(f"{name} is damaged ({error})") from None
        episodes = [_episode(each, name) for each in stored if len(each["rewards"])]
    spaces = renamed((storage.observation_space, storage.action_space), unescape)
    return Dataset(name, spaces[0], spaces[1], episodes)


def _declared_bytes(storage: Any) -> int:
    """Size a dataset by its metadata. This counts JPEG images as they are once decoded."""
    step_bytes = 16 + sum(
        math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize
        for space in _leaves((storage.observation_space, storage.action_space))
    )
    return storage.total_steps * step_bytes + storage.total_episodes * (step_bytes + EPISODE_BYTES)


def _stored_bytes(path: Path) -> int:
    """Size an HDF5 file's arrays, infos included, as they are once decompressed."""
    import h5py

    sizes: list[int] = []
    if path.is_file() and path.stat().st_size:
        with h5py.File(path, "r") as file:
            file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    return sum(sizes)


def _where(episode: str, step: int) -> str:
    return f"{episode}, step {step + 1}"


def _episode(stored: dict[str, Any], name: str) -> LoggedEpisode:
    steps, title = len(stored["rewards"]), f"{name}, episode {stored['id']}"
    for field, wanted in (("observations", steps + 1), ("actions", steps), ("terminations", steps)):
        if wrong := set(map(len, _leaves(stored[field]))) - {wanted}:
            raise UsageError(f"{title} has {wrong.pop()} {field} for {steps} steps, not {wanted}")
    return LoggedEpisode(
        renamed(stored["observations"], unescape),
        renamed(stored["actions"], unescape),
        stored["rewards"],
        bool(stored["terminations"][-1]),
        renamed(_infos(stored["infos"] or {}, steps), unescape),
        functools.partial(_where, title),
    )


def _infos(stored: dict[str, Any], steps: int) -> dict[str, Any]:
    """Keep what has a row for each state. A number may lack the one from the reset."""
    kept: dict[str, Any] = {}
    for key, rows in stored.items():
        if isinstance(rows, dict) and f"{TUPLE_ENTRY}0" in rows:
            rows = tuple(rows[f"{TUPLE_ENTRY}{i}"] for i in range(len(rows)))
        if isinstance(rows, dict | tuple):
            kept[key] = _infos(rows, steps) if isinstance(rows, dict) else rows
        elif np.shape(rows)[:1] == (steps + 1,):
            kept[key] = rows
        elif np.shape(rows) == (steps,) and rows.dtype.kind in "fiub":
            kept[key] = np.append(np.nan, rows)
    return kept


def check_writable(name: str | os.PathLike[str]) -> Path:
    """Return the folder for a new dataset. Hidden files and a new disk's own do not fill it."""
    _minari("")
    folder = Path(name).expanduser().absolute()
    if folder.exists() and not (
        folder.is_dir()
        and all(entry[0] == "." or entry in _MADE_BY_THE_SYSTEM for entry in os.listdir(folder))
    ):
        raise UsageError(f"{name} is not an empty folder. Choose another.")
    return folder


class MinariWriter(contextlib.AbstractContextManager):
    """Adds episodes to a new dataset, which is whole after each. A failure says what is saved."""

    def __init__(
        self, folder: Path, spaces: tuple[gym.Space[Any], gym.Space[Any]], played_by: str
    ) -> None:
        self._folder, self._played_by = folder, played_by
        self._spaces = renamed(spaces, escape)
        self._data = folder.resolve() / "data"
        self._storage: Any = None
        self._episodes = 0
        # Ctrl-C reaches only the main thread, so it cannot tear an episode that another writes.
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._is_new = files.claim_folder(self._data.parent)
        if not os.access(self._data.parent, os.W_OK):
            raise UsageError(f"cannot write to {self._folder}: it is not a writable folder")
        return self

    def __exit__(self, kind: Any, failure: BaseException | None, traceback: Any) -> None:
        self._thread.shutdown()
        if self._is_new:
            files.release_folder(self._data.parent)
        if self._episodes and failure is not None:
            saved = f"{self._episodes:,} episodes are" if self._episodes > 1 else "episode is"
            failure.add_note(f"The first {saved} saved in {self._folder}.")

    def add(self, episode: LoggedEpisode, seed: int) -> None:
        last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        arrays = {
            "observations": episode.observations,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": last & episode.terminated,
            "truncations": last & (not episode.terminated),
            "infos": episode.infos,
        }
        self._thread.submit(self._write, renamed(arrays, escape), seed).result()

    def _write(self, arrays: dict[str, Any], seed: int) -> None:
        if self._episodes:
            self._append(self._storage, arrays, seed)
        else:
            with files.creating_folder(self._data) as draft:
                self._append(self._create(draft), arrays, seed)
            self._storage = _storage_class().read(self._data)
        self._episodes += 1

    def _append(self, storage: Any, arrays: dict[str, Any], seed: int) -> None:
        size = sum(2 * array.nbytes + _HDF5_ARRAY_BYTES for array in _leaves(arrays))
        self._require_disk(storage.data_path / _HDF5_FILE, size)
        storage.update_episodes([_minari(".data_collector").EpisodeBuffer(seed=seed, **arrays)])

    def _create(self, folder: Path) -> Any:
        storage = _storage_class().new(folder, *self._spaces, jpeg_encoding=False)
        stem = re.sub(r"[^\w-]+", "-", self._folder.name) or "dataset"
        storage.update_metadata(
            {
                "dataset_id": stem if re.search(r".-v\d+$", stem) else f"{stem}-v0",
                "minari_version": _minari("").__version__,
                "algorithm_name": self._played_by,
            }
        )
        return storage

    def _require_disk(self, path: Path, size: int) -> None:
        """Try whether the file can grow, since HDF5 loses all of it when a write fails."""
        length = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(bytes(size))
        except OSError as error:
            raise UpsideError(f"cannot write to {self._folder}: {error.strerror}") from None
        finally:
            os.truncate(path, length)
