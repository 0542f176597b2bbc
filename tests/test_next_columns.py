"""Columns of a CSV that hold the next observation."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import upside
from upside.datasets.csv_files import read_csv

# Two episodes of (s, a, r, s'). The first is truncated, so its last s' is in no other row.
ROWS = ["a,1,5,0,1,2,5", "a,2,5,1,1,3,6", "b,7,8,1,1,9,4"]
OBSERVATIONS = [[[1, 5], [2, 5], [3, 6]], [[7, 8], [9, 4]]]
PAIR, NUMBER = spaces.Box(0, 9, (2,)), spaces.Box(0, 9, ())


def read(now, later, space=None, rows=ROWS):
    Path("log.csv").write_text("\n".join([f"episode,{now},action,reward,{later}", *rows]), "utf-8")
    return read_csv(Path("log.csv"), None if space is None else (space, spaces.Discrete(2)))


@pytest.mark.parametrize("space", [None, PAIR])
@pytest.mark.parametrize(
    ("now", "later"),
    [
        ("obs_{}", "obs_next_{}"),
        ("obs_{}", "next_obs_{}"),
        ("obs_{}", "obs_{}_next"),
        ("obs_{}", "next_state_{}"),
        ("obs{}", "nextObs{}"),
        ("Observation[{}]", "Next observation[{}]"),
        ("observations.{}", "next_observations.{}"),
        ("obs_{}", "obs_{} (next)"),
        ("obs_{}", "obs_{}'"),
        ("state_{}", "state′_{}"),
        ("obs_{}", "obs_prime_{}"),
        ("obs_{} (t)", "obs_{} (t+1)"),
        ("obs_t_{}", "obs_tp1_{}"),
        ("obs_t_{}", "obs_t1_{}"),
        ("obs_{}", "new_obs_{}"),
        ("obs_{}", "obs2_{}"),
        ("state_before_{}", "state_after_{}"),
        ("obs_{}", "obs_following_{}"),
    ],
)
def test_next_columns_are_the_next_observation_and_no_input(now, later, space):
    dataset = read(*(",".join(map(name.format, (0, 1))) for name in (now, later)), space)
    observations = [episode.observations for episode in dataset.episodes]
    if isinstance(dataset.observation_space, spaces.Dict):
        (key,) = dataset.observation_space
        observations = [each[key] for each in observations]
    assert [each.tolist() for each in observations] == OBSERVATIONS


@pytest.mark.parametrize("later", ["x',current'", "next_x,next_current", "obs_x_next,current_next"])
def test_the_keys_of_an_environment_need_no_prefix(later):
    first = read("x,current", later, spaces.Dict(x=NUMBER, current=NUMBER)).episodes[0]
    assert first.observations["x"].tolist() == [1, 2, 3]
    assert first.observations["current"].tolist() == [5, 5, 6]


@pytest.mark.parametrize(
    ("now", "later", "message"),
    [
        ("obs_0,obs_1", "obs_next_0,note", "obs_next_0 may hold .* no such column for obs_1"),
        ("obs_x,obs_y", "obs_x_after,note", "obs_x_after may hold .* no such column for obs_y"),
        ("obs_x,obs_y", "obs_next_0,obs_next_1", "obs_next_0, obs_next_1 may hold the next"),
        ("obs_a_0,obs_a_1", "obs_b_0,obs_b_1", "obs_b_0, obs_b_1 may hold the next"),
        ("obs_x,obs_y", "obs_x2,note", "obs_x2 may hold the next"),
        ("obs_x,obs_y", "obs_y',obs_x'", "line 2: obs_x' is 5, but obs_x is 2 at the next step"),
    ],
)
def test_doubtful_columns_are_named(now, later, message):
    with pytest.raises(upside.UsageError, match=message):
        read(now, later)


@pytest.mark.parametrize(
    ("now", "space"),
    [("prev_obs_0,prev_obs_1", None), ("obs_prev_0,obs_prev_1", None), ("old_0,old_1", PAIR)],
)
def test_an_observation_that_was_logged_after_its_action_is_no_input(now, space):
    with pytest.raises(upside.UsageError, match="obs_0, obs_1 may hold the next observation"):
        read(now, "obs_0,obs_1", space, rows=[*ROWS[:2], "a,3,6,1,1,9,4"])


def test_episodes_of_one_step_go_by_the_names_alone():
    dataset = read("obs_0,obs_1", "obs_next_0,obs_next_1", rows=ROWS[2:])
    assert dataset.episodes[0].observations.tolist() == OBSERVATIONS[1]
    with pytest.raises(upside.UsageError, match="obs_new_0, obs_new_1 may hold the next"):
        read("obs_0,obs_1", "obs_new_0,obs_new_1", rows=ROWS[2:])


def test_what_the_environment_shows_is_an_input_whatever_its_name():
    space = spaces.Dict(piece=NUMBER, next_piece=NUMBER)
    first = read("obs_piece,height", "obs_next_piece,note", space).episodes[0]
    assert first.observations["piece"].tolist() == [1, 2, 2]
    assert first.observations["next_piece"].tolist() == [2, 3, 3]


def test_lags_rates_actions_and_info_metrics_keep_their_roles():
    Path("log.csv").write_text(
        "episode,obs_x,obs_prev_x,obs_x_dot,obs_time_to_next_bus,action_x,reward,info_x,final_x\n"
        "1,1,0,7,3,2,0,2,2\n1,2,1,8,2,4,0,4,4\n1,4,2,9,1,5,0,5,5\n"
    )
    dataset = read_csv(Path("log.csv"), None)
    assert set(dataset.observation_space) == {"x", "prev_x", "x_dot", "time_to_next_bus"}
    assert set(dataset.action_space) == {"x"}
    assert set(dataset.episodes[0].infos) == {"x", "final_x"}


def test_the_next_action_and_mask_are_no_part_of_this_step():
    Path("log.csv").write_text(
        "episode,obs,action,action_next,reward,mask_0,mask_1,mask_next_0,mask_next_1,obs_next\n"
        "1,0,0,1,0,1,0,1,1,1\n1,1,1,,0,1,1,0,1,\n"
    )
    dataset = read_csv(Path("log.csv"), None)
    assert dataset.action_space == spaces.Discrete(2)
    assert dataset.episodes[0].observations.tolist() == [0, 1, 1]
    assert np.array_equal(dataset.episodes[0].infos["action_mask"], [[1, 0], [1, 1], [0, 1]])
