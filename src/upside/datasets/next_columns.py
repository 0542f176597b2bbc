"""Finding the columns that hold the next step's values, which an agent must never see early."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from upside.core.errors import UsageError
from upside.datasets.columns import role_of, split_index, without_now
from upside.datasets.sheet import Sheet

# These mark a column by name alone. Any other word does so if the numbers bear it out.
_NEXT = re.compile(r"next|nxt|prime|tp1|t_?plus_?(?:1|one)")
_OTHER_WORD = re.compile(r"(?<![^_])[^\W\d_][^_]*|(?:(?<=obs)|(?<=state)|(?<=observation))2(?=_)")
_PAST = re.compile(r"prev|last|lag|past|hist|tm1|minus")
_ROUNDING = 1e-3  # as a share of a column's range


def says_next(name: str) -> bool:
    return bool(_NEXT.search(name))


def find_next_columns(
    sheet: Sheet, names: list[str], episodes: list[np.ndarray], inputs: Collection[str] | None
) -> dict[str, str]:
    """Map a column to the one that holds its value of a step later.

    `inputs` are the columns that an environment's spaces take. Without an environment every
    observation column would be an input, so a doubtful one is refused.
    """
    before = np.concatenate([rows[:-1] for rows in episodes])
    after = np.concatenate([rows[1:] for rows in episodes])
    found: dict[str, str] = {}
    for word, pairs in _candidates(names, inputs).items():
        differing = {now: _differing(sheet, now, pairs[now], before, after) for now in pairs}
        if says_next(word):
            for now, later in pairs.items():
                sheet.require(later)
                for at in differing[now][:1]:
                    raise _contradiction(sheet, now, later, int(before[at]), int(after[at]))
        else:
            pairs = {now: later for now, later in pairs.items() if not differing[now].size}
            changes = (sheet.columns[now][before] != sheet.columns[now][after] for now in pairs)
            if not any(map(np.any, changes)):
                untested = not before.size and {*pairs, *pairs.values()} >= _observations(names)
                if untested and inputs is None:
                    _refuse_if_inputs(sheet, pairs.values(), "no episode has two steps to compare")
                continue
        found |= pairs
    if inputs is None:
        _require_whole_observation(sheet, names, found)
        _refuse_shifted_copy(sheet, _observations(names) - set(found.values()), before, after)
    _refuse_late_observation(sheet, set(names) - set(found.values()), inputs, before, after)
    return found


def _observations(names: Iterable[str]) -> set[str]:
    return {name for name in names if role_of(name)[0] == "observation"}


def _identities(name: str) -> list[tuple[str, str]]:
    """Return what a column holds, as spelt and then loosely: obs_t_0 is the same as state0."""
    spellings = "_".join(filter(None, name.split("_"))), without_now(name)
    return [(role or "observation", rest) for role, rest in map(role_of, filter(None, spellings))]


def _unmarked(name: str) -> Iterator[tuple[str, str]]:
    """Yield each word that may mark this column as a step ahead, with the rest of its name."""
    role, _ = role_of(name)
    if role in (None, "observation") or (role != "info" and says_next(name)):
        for match in (_NEXT if says_next(name) else _OTHER_WORD).finditer(name):
            if without_now(match[0]):
                yield match[0], name[: match.start()] + name[match.end() :]


def _candidates(names: list[str], inputs: Collection[str] | None) -> dict[str, dict[str, str]]:
    """Pair the columns whose names differ by one word, and group the pairs by that word."""
    present = [name for name in names if role_of(name)[0]] if inputs is None else sorted(inputs)
    by_identity = {_identities(name)[at]: name for at in (-1, 0) for name in present}
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for later in (name for name in names if name not in (inputs or ())):
        for word, rest in _unmarked(later):
            now = next(filter(None, map(by_identity.get, _identities(rest))), later)
            if now != later and (says_next(word) or _identities(now)[0][0] == "observation"):
                groups[word][now] = later
    return groups


def _differing(
    sheet: Sheet, now: str, later: str, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Return the steps at which `later` is not what `now` holds on the following row."""
    claimed, actual = sheet.columns[later][before], sheet.columns[now][after]
    finite = actual[np.isfinite(actual)]
    tolerance = _ROUNDING * np.ptp(finite) if finite.size else 0
    agrees = np.isclose(claimed, actual, rtol=1e-6, atol=tolerance) | np.isnan(actual)
    return np.flatnonzero(~(agrees | (np.isnan(claimed) & says_next(later))))


def _contradiction(sheet: Sheet, now: str, later: str, row: int, next_row: int) -> UsageError:
    claimed, actual = sheet.columns[later][row], sheet.columns[now][next_row]
    now, later = sheet.titles[now], sheet.titles[later]
    return sheet.refuse(
        row,
        f"{later} is {claimed:g}, but {now} is {actual:g} at the next step, on line "
        f"{sheet.lines[next_row]}. Mark where episodes end and keep their steps in order, or "
        f"rename {later} if it is not the next {now}.",
    )


def _require_whole_observation(sheet: Sheet, names: list[str], found: dict[str, str]) -> None:
    """A next value for just a part of the observation may as well be a forecast, and an input."""
    current = _observations(names) - set(found.values())
    unmatched = [
        name
        for name in current - found.keys()
        if re.search(rf"^({_NEXT.pattern})|({_NEXT.pattern})[\d_]*$", role_of(name)[1])
    ]
    _refuse_if_inputs(sheet, unmatched, "no column holds the same at the current step")
    if lacking := current - found.keys():
        why = f"there is no such column for {_listed(sheet, lacking)}"
        _refuse_if_inputs(sheet, found.values(), why)


def _refuse_shifted_copy(
    sheet: Sheet, inputs: set[str], before: np.ndarray, after: np.ndarray
) -> None:
    """Refuse inputs that foretell others: half of them all, or any named after what it foretells.

    A lag and a queue also repeat a column a step later, and are fair inputs.
    """
    varying = [name for name in inputs if len(np.unique(sheet.columns[name])) > 1]
    by_values = {hash(sheet.columns[name][after].tobytes()): name for name in varying}
    pairs = {
        later: now
        for later in varying
        if (now := by_values.get(hash(sheet.columns[later][before].tobytes())))
        and split_index(now)[0] != split_index(later)[0]
        and not _PAST.search(now)
    }
    halves = 2 * len(pairs) == len({*pairs, *pairs.values()}) == len(varying)
    doubtful = [later for later, now in pairs.items() if halves or later.startswith(now)]
    _refuse_if_inputs(sheet, doubtful if before.size else (), "that cannot be told from the names")


def _refuse_late_observation(
    sheet: Sheet,
    names: set[str],
    inputs: Collection[str] | None,
    before: np.ndarray,
    after: np.ndarray,
) -> None:
    """Refuse rows laid out as (previous state, action, reward, state), whatever their names."""
    left = list(itertools.takewhile(lambda name: role_of(name)[0] != "action", sheet.columns))
    earlier = {
        hash(sheet.columns[name][after].tobytes()): name
        for name in names.intersection(left).difference(inputs or ())
    }
    seen = _observations(names) if inputs is None else set(inputs)
    copies = {
        name: earlier.get(hash(sheet.columns[name][before].tobytes()), "")
        for name in seen - set(left)
        if role_of(name)[0] in (None, "observation")
        and len(np.unique(sheet.columns[name][before])) > 1
    }
    if copies and all(copies.values()):
        late, early = _listed(sheet, copies), _listed(sheet, copies.values())
        raise UsageError(
            f"in {sheet.name}, {late} may hold the next observation, since the same numbers are in "
            f"{early} a row later. Name the one before the action obs and the one after it "
            "next_obs. If the names are right, put the observation left of the action."
        )


def _refuse_if_inputs(sheet: Sheet, names: Iterable[str], why: str) -> None:
    if doubtful := _observations(names):
        raise UsageError(
            f"in {sheet.name}, {_listed(sheet, doubtful)} may hold the next observation, but "
            f"{why}. Remove or rename what the agent must not see, or name the environment."
        )


def _listed(sheet: Sheet, names: Iterable[str]) -> str:
    titles = [sheet.titles[name] for name in sorted(names)]
    return ", ".join(titles[:6]) + (f" and {len(titles) - 6} more" if titles[6:] else "")
