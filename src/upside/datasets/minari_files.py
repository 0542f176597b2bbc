"""Minari datasets."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from upside.core.errors import UsageError, import_extra
from upside.datasets.dataset import Dataset, Logged
from upside.storage.files import reading

_EPISODES_A_WRITE = 16


def _minari(module: str) -> Any:
    for package in ("h5py", "PIL"):
        import_extra(package, "data", "A Minari dataset")
    return import_extra(f"minari{module}", "data", "A Minari dataset")


def _map(function: Any, nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _map(function, value) for key, value in nested.items()}
    return (
        tuple(_map(function, x) for x in nested) if isinstance(nested, tuple) else function(nested)
    )


def _lengths(nested: Any) -> set[int]:
    found: set[int] = set()
    _map(lambda rows: found.add(len(rows)), nested)
    return found


def find_dataset(name: str) -> Path | None:
    """Return the metadata file of a dataset's folder, or of an id in Minari's local store."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.search(r"-v\d+$", name):
        folder = _minari(".storage").get_dataset_path(name)
    places = folder / "data" / "metadata.json", folder / "metadata.json"
    return next((place for place in places if place.is_file()), None)


def read_minari(metadata: Path, name: str) -> Dataset:
    storages = _minari(".dataset.minari_storage").MinariStorage
    with reading(metadata):
        # Without both spaces Minari would make the environment that the file names.
        if (
            not {"observation_space", "action_space"}
            <= storages.read_raw_metadata(metadata.parent).keys()
        ):
            raise UsageError(
                f"{name} does not record its spaces. Write it again with a newer Minari."
            )
        try:
            storage = storages.read(metadata.parent)
            stored = list(storage.get_episodes(range(storage.total_episodes)))
        except ImportError as error:
            raise UsageError(f"reading {name} needs another package: {error}") from None
        except OSError as error:
            raise UsageError(f"{name} is damaged ({error})") from None
        episodes = [_episode(each, name) for each in stored if len(each["rewards"])]
    return Dataset(name, storage.observation_space, storage.action_space, episodes)


def _where(episode: str, step: int) -> str:
    return f"{episode}, step {step + 1}"


def _episode(stored: dict[str, Any], name: str) -> Logged:
    steps, title = len(stored["rewards"]), f"{name}, episode {stored['id']}"
    for field, wanted in (("observations", steps + 1), ("actions", steps)):
        if wrong := _lengths(stored[field]) - {wanted}:
            raise UsageError(f"{title} has {wrong.pop()} {field} for {steps} steps, not {wanted}")

    def from_the_reset(infos: dict[str, Any]) -> dict[str, Any]:
        """Keep what has a row for each state. A number may lack the one from the reset."""
        kept: dict[str, Any] = {}
        for key, rows in infos.items():
            if isinstance(rows, dict) and "_index_0" in rows:  # how HDF5 holds a tuple
                rows = tuple(rows[f"_index_{i}"] for i in range(len(rows)))
            if isinstance(rows, dict | tuple):
                kept[key] = from_the_reset(rows) if isinstance(rows, dict) else rows
            elif np.shape(rows)[:1] == (steps + 1,):
                kept[key] = rows
            elif np.shape(rows) == (steps,) and rows.dtype.kind in "fiub":
                kept[key] = np.append(np.nan, rows)
        return kept

    return Logged(
        stored["observations"],
        stored["actions"],
        stored["rewards"],
        bool(stored["terminations"][-1]),
        from_the_reset(stored["infos"] or {}),
        functools.partial(_where, title),
    )


def check_writable(name: str | os.PathLike[str]) -> Path:
    _minari("")
    folder = Path(name).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{name} is not an empty folder. Choose another.")
    return folder


def write_minari(
    folder: Path,
    spaces: tuple[gym.Space[Any], gym.Space[Any]],
    episodes: Iterable[tuple[int, Logged]],
    played_by: str,
) -> None:
    """Store episodes, each given with its seed. The folder appears only when it is complete."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    minari, buffer = _minari(""), _minari(".data_collector").EpisodeBuffer
    stem = re.sub(r"[^\w-]+", "-", folder.name)
    scratch = Path(tempfile.mkdtemp(prefix=f".{stem}.", dir=folder.parent))
    draft = scratch / "dataset"  # which gets the usual permissions, where `scratch` is private
    draft.mkdir()

    def buffered(seed: int, episode: Logged) -> Any:
        last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        ends = last & episode.terminated, last & (not episode.terminated)
        names = "observations", "actions", "rewards", "terminations", "truncations"
        arrays = dict(zip(names, (*episode[:3], *ends), strict=True))
        return buffer(seed=seed, infos=episode.infos, **arrays)

    try:
        storages = _minari(".dataset.minari_storage").MinariStorage
        storage = storages.new(draft / "data", *spaces, jpeg_encoding=False)
        identity = stem if re.search(r"-v\d+$", stem) else f"{stem}-v0"
        storage.update_metadata(
            {
                "dataset_id": identity,
                "minari_version": minari.__version__,
                "algorithm_name": played_by,
            }
        )
        buffers = itertools.starmap(buffered, episodes)
        while batch := list(itertools.islice(buffers, _EPISODES_A_WRITE)):
            storage.update_episodes(batch)
        draft.replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
