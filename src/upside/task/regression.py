"""What ridge regression can tell from random play: is something hidden, sparse or noisy?

It predicts the reward, and the change of each observed number, and is scored on steps that it was
not fitted to. Errors also come from the model being poor, so only a large effect counts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_LAGS = 8
_TAIL = 0.02  # of each target is clipped, or a few collisions would be most of its variance
_FOLDS, _FEWEST_ROWS, _RIDGE = 5, 60, 1e-3
_WIDEST, _WIDEST_ACTION, _RANDOM_FEATURES = 20, 8, 128
_UNEXPLAINED = 0.3  # the share of a variance that the present must leave
_GAIN = 0.6  # and the share of that which the past must explain
_SAME = 0.95  # the share of steps with one reward, above which rewards are sparse
_ONLY_COSTS = 0.01  # or the share of their variance that the action leaves, below which they are
_CLOCK = 0.999  # a correlation
_SURE = 3  # standard errors
_COLUMNS = 0.3  # the share of the observed numbers for which both must hold


class History(NamedTuple):
    """Consecutive steps of one lane, with categories and discrete actions one-hot."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    over: np.ndarray

    @property
    def firsts(self) -> np.ndarray:
        """The row at which each row's episode began."""
        return np.maximum.accumulate(np.arange(len(self.over)) * np.roll(self.over, 1))

    @property
    def going(self) -> np.ndarray:
        """The rows whose next observation is in the next row."""
        return np.flatnonzero(~self.over[:-1])

    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations and the actions, standardised and few enough to fit."""
        seen, actions = _standardised(self.observations), _standardised(self.actions)
        return _narrowed(seen, _RANDOM_FEATURES), _narrowed(actions, _WIDEST_ACTION)


def rewards_are_sparse(history: History) -> bool:
    """Whether nearly every step pays the same, or only for what its action costs."""
    rewards, actions = history.rewards, history.actions
    if np.unique(rewards, return_counts=True)[1].max() > _SAME * len(rewards):
        return True
    costs = _standardised(np.hstack([actions, actions**2]))
    if len(rewards) < max(_FEWEST_ROWS, 5 * costs.shape[1]):
        return False
    costs = np.hstack([np.ones((len(rewards), 1)), costs])
    return bool(_held_out_errors(costs, _standardised(rewards[:, None])).var() < _ONLY_COSTS)


def shows_a_clock(history: History) -> bool:
    """Whether some observed number counts the steps of an episode, up or down."""
    elapsed = _standardised((np.arange(len(history.over)) - history.firsts)[:, None])
    correlations = _standardised(history.observations).T @ elapsed / len(elapsed)
    return bool((abs(correlations) > _CLOCK).any())


def shared_noise(first: History, second: History) -> float:
    """Return the largest share of a number's changes that comes from outside.

    The two plays have the same seeds and other actions. What the present does not predict, and yet
    both plays meet at the same step, is chance or data. Chaos would differ between them.
    """
    places, errors = [], []
    for play in (first, second):
        going, episodes = play.going, np.cumsum(play.over) - play.over
        if len(going) < _FEWEST_ROWS:
            return 0.0
        changes = np.column_stack([play.rewards[:-1], np.diff(play.observations, axis=0)])[going]
        errors.append(np.zeros_like(changes))
        present = _nonlinear(np.hstack(play.inputs()))[going]
        varies = np.ptp(changes, axis=0) > 0
        errors[-1][:, varies] = _held_out_errors(present, _standardised(changes)).clip(-2, 2)
        places.append((episodes * 2**32 + np.arange(len(episodes)) - play.firsts)[going])
    both, ours, theirs = np.intersect1d(*places, return_indices=True)
    if len(both) < _FEWEST_ROWS:
        return 0.0
    products = errors[0][ours] * errors[1][theirs]
    return float((products.mean(0) - _SURE * products.std(0) / len(both) ** 0.5).max())


def what_the_past_predicts(history: History) -> str | None:
    """Return "the reward" or "the next observation", if it takes an earlier step to predict."""
    if len(history.over) < _FEWEST_ROWS:
        return None
    (seen, actions), rewards = history.inputs(), history.rewards[:, None]
    steps, first, going = np.arange(len(seen)), history.firsts, history.going
    earlier = [np.maximum(steps - lag, first) for lag in range(1, _LAGS + 1)]
    present = _nonlinear(np.hstack([seen, actions]))
    moved = _standardised(seen - seen[earlier[0]])
    pasts = [_past(seen, actions, then) for then in (*earlier, first)]
    pasts.append(np.hstack([np.ones_like(rewards), actions, moved]))

    endings = np.flatnonzero(history.over)  # where a reward may answer a cue from long before
    for rows in (going, endings):
        if _needs_the_past(present, pasts, rewards[rows], rows).any():
            return "the reward"
    if len(going) < _FEWEST_ROWS:
        return None
    changes = _standardised(seen[going + 1] - seen[going])
    # Numbers that move together, such as a row of range finders, count as one.
    weights = 1 / ((changes.T @ changes / len(changes)) ** 2).sum(0)
    needy = weights[_needs_the_past(present, pasts, changes, going)]
    return "the next observation" if needy.sum() > _COLUMNS * weights.sum() else None


def _needs_the_past(
    present: np.ndarray, pasts: list[np.ndarray], targets: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Flag the targets that the present leaves open and one of the pasts settles."""
    if len(rows) < _FEWEST_ROWS:
        return np.zeros(targets.shape[1], bool)
    low, high = np.quantile(targets, [_TAIL, 1 - _TAIL], axis=0)
    targets = np.where(high > low, targets.clip(low, high), targets)
    targets, varies = _standardised(targets), np.ptp(targets, axis=0) > 0
    errors = _held_out_errors(present[rows], targets)
    before = np.minimum(errors.var(0), 1)
    # Where the present model is poor, its errors are harder to predict than the targets are.
    after = [_held_out_errors(past[rows], np.hstack([errors, targets])).var(0) for past in pasts]
    least = np.reshape(after, (2 * len(pasts), len(before))).min(0)
    varies[varies] = (before > _UNEXPLAINED) & (least < (1 - _GAIN) * before)
    return varies


def _held_out_errors(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Predict every fifth row by ridge regression on all the others, and so on in turn."""
    folds = [np.s_[first::_FOLDS] for first in range(_FOLDS)]
    grams = [features[fold].T @ features[fold] for fold in folds]
    sums = [features[fold].T @ targets[fold] for fold in folds]
    gram, total = sum(grams) + _RIDGE * len(features) * np.eye(features.shape[1]), sum(sums)
    errors = targets.copy()
    for fold, own_gram, own_sum in zip(folds, grams, sums, strict=True):
        errors[fold] -= features[fold] @ np.linalg.solve(gram - own_gram, total - own_sum)
    return errors


def _nonlinear(inputs: np.ndarray) -> np.ndarray:
    """Return a constant, the inputs, their products, and random hinges of them."""
    few, rng = _narrowed(inputs, _WIDEST), np.random.default_rng(0)
    left, right = np.triu_indices(few.shape[1])
    turned = few @ rng.normal(size=(few.shape[1], _RANDOM_FEATURES)) / max(few.shape[1], 1) ** 0.5
    hinges = np.maximum(turned + rng.normal(size=_RANDOM_FEATURES), 0)
    products = few[:, left] * few[:, right] / max(few.shape[1], 1)
    return np.hstack([np.ones((len(inputs), 1)), inputs, products, hinges / 8])


def _past(seen: np.ndarray, actions: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Return an earlier step, alone and times the present action."""
    had_one = (then < np.arange(len(then)))[:, None]
    step = _narrowed(np.hstack([seen[then], actions[then] * had_one]), _WIDEST)
    crossed = (step[:, :, None] * actions[:, None, :]).reshape(len(step), -1)
    return np.hstack([np.ones((len(step), 1)), _narrowed(seen, _WIDEST), step, crossed])


def _standardised(columns: np.ndarray) -> np.ndarray:
    """Leave out the columns that never change."""
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    columns = columns - columns.mean(0)
    columns = columns / abs(columns).max(0, initial=0)  # so that their squares stay finite
    return (columns / columns.std(0)).clip(-5, 5)


def _narrowed(columns: np.ndarray, width: int) -> np.ndarray:
    if columns.shape[1] <= width:
        return columns
    mix = np.random.default_rng(0).normal(size=(columns.shape[1], width))
    return columns @ mix / columns.shape[1] ** 0.5
