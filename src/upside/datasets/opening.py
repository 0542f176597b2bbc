"""Opening logs by name."""

from __future__ import annotations

from pathlib import Path

from upside.core.codec import Codec
from upside.core.errors import UsageError
from upside.datasets.csv_files import read_csv
from upside.datasets.dataset import Dataset
from upside.datasets.minari_files import find_dataset, read_minari


def open_logs(name: str, codec: Codec | None) -> Dataset:
    """Read a CSV or a Minari dataset. `codec` is the environment's, where there is one."""
    path = Path(name).expanduser()
    if path.is_file():
        dataset = read_csv(path, (codec.observation_space, codec.action_space) if codec else None)
    elif metadata := find_dataset(name):
        dataset = read_minari(metadata, name)
    else:
        raise UsageError(f"there is no CSV file or Minari dataset at {name}")
    if not dataset.episodes:
        raise UsageError(f"{name} holds no episodes")
    return dataset
