"""Learning from Minari datasets and CSV files."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tasks import Collect, Counter, Moody, assert_same, play, resume, train
from test_awkward import Everything

import upside
from upside.cli.main import run
from upside.core import machine
from upside.core.actions import ActionCodec
from upside.core.codec import Codec
from upside.core.protocols import Perception
from upside.datasets.dataset import LoggedEpisode
from upside.datasets.experience import experience_of
from upside.datasets.minari_files import MinariWriter
from upside.datasets.opening import open_logs
from upside.datasets.table import Table

CLEAN = """episode,step,obs_0,obs_1,action,reward,terminated,share
a,0,0,0.25,1,1200.5,0,1
a,1,1,0.5,0,-2.25,1,0.5
b,0,0,0.75,1,1,0,1
b,1,1,0.125,,,,
"""


def experience(name, env=Collect, **codec):
    codec = Codec(env.observation_space, env.action_space, **codec)
    return experience_of(open_logs(name, codec), codec)[0]


def from_csv(text):
    Path("log.csv").write_text(text, "utf-8", newline="")
    return experience("log.csv", info_metrics=("share/last",))


def test_a_csv_gives_these_transitions():
    steps = from_csv(CLEAN)
    assert steps.time_step.vector[:, 0].tolist() == [[0, 0.25], [1, 0.5], [0, 0.75]]
    assert steps.next_time_step.vector[2, 0].tolist() == [1, 0.125]
    assert steps.action.ravel().tolist() == [1, 0, 1]
    assert steps.reward.ravel().tolist() == [1200.5, -2.25, 1]
    assert steps.terminated.ravel().tolist() == [False, True, False]
    assert steps.truncated.ravel().tolist() == [False, False, True]
    assert steps.time_step.info_metrics.ravel().tolist() == [0, 1, 0]
    assert steps.next_time_step.info_metrics.ravel().tolist() == [1, 0.5, 1]


_HEADER, *_ROWS = CLEAN.splitlines(keepends=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Line 3, March\n\n" + CLEAN.replace("\nb,0", "\n,,,\n\nb,0") + "\n",
        CLEAN.replace(",", "\t").upper(),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200.5", '"$1,200.50"').replace("-", "−").replace(",1,0.5\n", ",TRUE,50%\n"),
        CLEAN.replace("obs_0,obs_1", "Observation[1], Observation[2]").replace(
            "reward", "Reward ($)"
        ),
        CLEAN.replace("-2.25", "($2.25)").replace("1200.5", "１２００．５"),
        CLEAN.replace("-2.25", "2.25-"),
        CLEAN.replace("share", "share,cell").replace(",0.5\n", ',0.5,"(3,4)"\n'),
        CLEAN.replace("\na,", "\n#1,").replace("\nb,", "\n# 2,"),
        "# " + CLEAN.replace("\nb,0", "\n# pump off, then restarted\nb,0"),
        "# columns: episode, step, reward, and so on\nState, action, reward\n" + CLEAN,
        "# setting\n" * 200 + CLEAN.replace("\nb,0", f"\n{_HEADER}b,0"),
        _HEADER + "".join(_ROWS[i] for i in (1, 2, 0, 3)),
        "".join(line.partition(",")[2].partition(",")[2] for line in (_HEADER, *_ROWS)),
    ],
)
def test_a_csv_as_people_save_it_reads_the_same(text):
    assert_same(from_csv(text), from_csv(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-2.25", "oops", "line 3: reward is 'oops', not a number"),
        ("0.75", "", "line 4: obs_1 is empty"),
        ("0.75,1", "0.75,7", r"line 4 has an action of 7.0, outside Discrete\(2\)"),
        ("a,1", "a,2", "line 3: step 2 follows step 0"),
        ("1200.5,0", "1200.5,1", "line 2: the episode ends here"),
        ("1200.5", "1200,5", "line 2 has 9 cells"),
        ("obs_1", "other", "no column obs_1"),
        ("reward", "pay", "no header line with a column named reward"),
        ("b,1,1,0.125,,,,", "Total,2,1,1.5,2,1199.25,1,", "line 5: a row of the total"),
        ("share", "OBS 1", "2 columns named"),
        ("share", "observation_1", "both obs_1 and observation_1"),
        ("-2.25", '"-2,25"', "mixes decimal marks"),
        ("0,1\na,1", '0,"1\na,1', "line 2 has a quote that is not closed"),
        ("episode", "c,0,0,0.5,1,1,1,1\nepisode", "line 1 has data above the header"),
        ("share\n", "share\n,,m,m/s,-,€,,%\n", "line 2: there is no number"),
        ("a,1,1,0.5,0,-2.25,1,0.5", ",".join(["#REF!"] * 8), "line 3: there is no number"),
        ("a,1,1,0.5", "#N/A,#N/A,1,0.5", "line 3: step is '#N/A'"),
    ],
)
def test_a_bad_row_is_named(old, new, message):
    with pytest.raises(upside.UsageError, match=message):
        from_csv(CLEAN.replace(old, new, 1))


@pytest.mark.parametrize(
    ("names", "last_rows"),
    [
        ("terminated,truncated", ("1,1", "0,1")),
        ("terminals,timeouts", ("1,0", "0,1")),
        ("dones,TimeLimit.truncated", ("1,", "1,True")),
        ("is_terminal,is_last", ("1,1", "0,1")),
        ("terminated,done", ("1,1", "0,1")),
    ],
)
def test_endings_are_read_under_the_names_of_other_libraries(names, last_rows):
    rows = "".join(f"0,1,1,0,0\n1,1,1,{last}\n" for last in last_rows)
    Path("log.csv").write_text(f"obs,action,reward,{names}\n{rows}")
    episodes = open_logs("log.csv", None).episodes
    assert [(len(each.rewards), each.terminated) for each in episodes] == [(2, True), (2, False)]


def test_a_key_of_the_observation_ends_no_episode():
    Path("log.csv").write_text("timeout,action,reward,done\n1,1,1,0\n1,0,1,1")
    codec = Codec(spaces.Dict(timeout=spaces.Discrete(2)), spaces.Discrete(2))
    (episode,) = open_logs("log.csv", codec).episodes
    assert episode.terminated


def test_a_column_that_only_sounds_like_an_ending_is_a_metric_and_one_with_text_is_none():
    Path("log.csv").write_text("obs,action,reward,done,timeout,cost\n0,1,1,0,1,3\n1,0,1,1,30,4 kg")
    (episode,) = open_logs("log.csv", None).episodes
    assert episode.terminated and list(episode.infos) == ["timeout"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,obs,action,reward,done\n0,0,1,1,0\n1,0,1,1,0\n0,0,1,1,1", "line 4: t goes back from 1"),
        ("obs,action,reward,done\n0,1,1,0", "nothing in log.csv says where episodes end"),
        ("episode,obs,action,reward,timeout\n1,0,1,1,1\n1,0,1,1,0", "If timeout does not end"),
        ("obs,action,action_prob,reward,done\n0,1,0.5,1,1", "both action and action_prob"),
    ],
)
def test_episodes_and_actions_are_not_guessed(text, message):
    Path("log.csv").write_text(text)
    with pytest.raises(upside.UsageError, match=message):
        open_logs("log.csv", None)


@pytest.mark.parametrize("cell", ["1.200", "(1.200)", "1.200 €"])
def test_an_ambiguous_number_is_not_guessed(cell):
    with pytest.raises(upside.UsageError, match=r"1\.200 could have decimals"):
        from_csv(f"episode;obs_0;obs_1;action;reward\n1;0;0;1;{cell}\n")


def test_a_percentage_is_not_guessed_where_the_space_runs_to_100():
    Path("log.csv").write_text("episode,obs,action,reward\n1,0,50%,1\n")
    with pytest.raises(upside.UsageError, match=r"line 2: action is 50%, .* 0\.5 or 50"):
        experience("log.csv", with_actions(spaces.Box(0, 100, ())))


def with_actions(space):
    return SimpleNamespace(observation_space=spaces.Box(0, 1, ()), action_space=space)


def write_one_action(kind, action):
    if kind == "csv":
        Path("logs").write_text(f"episode,obs,action,reward\n1,0,{action},1\n")
        return
    anything = spaces.Box(-np.inf, np.inf, (), np.float64)
    with MinariWriter(Path("logs"), (anything, anything), "test") as writer:
        writer.add(LoggedEpisode(np.zeros(2), np.array([action]), np.ones(1), True, {}, str), 0)


@pytest.mark.parametrize("kind", ["csv", "minari"])
@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Box(-1, 1, ()), 50),
        (spaces.Box(-1, 1, ()), -1.01),
        (spaces.Box(0, 1e6, ()), -1),
        (spaces.Box(1000, 1001, ()), 1001.1),
        (spaces.Box(0, np.inf, ()), -0.01),
        (spaces.Box(0, 9, (), int), 2.5),
        (spaces.Discrete(3), 0.5),
    ],
)
def test_an_action_is_never_moved_silently(kind, space, action):
    write_one_action(kind, action)
    with pytest.raises(upside.UsageError, match=rf" [12] has an action of {action}, outside"):
        experience("logs", with_actions(space))


def test_an_action_that_was_rounded_past_its_bound_counts_as_that_bound():
    write_one_action("csv", 3.142)
    steps = experience("logs", with_actions(spaces.Box(-np.pi, np.pi, ())))
    assert steps.action.ravel().tolist() == [1]


@pytest.mark.parametrize(("limit", "length"), [({}, 10_003), ({"limit": 5}, 12)])
def test_an_episode_is_never_cut(limit, length):
    rows = [f"0,1,{step},{step == length - 1}\n" for step in range(length)]
    Path("log.csv").write_text("obs,action,reward,done\n" + "".join(rows))
    steps = experience("log.csv", with_actions(spaces.Discrete(2)), **limit)
    assert steps.reward.ravel().tolist() == list(range(length))
    assert np.flatnonzero(steps.terminated).tolist() == [length - 1]
    assert not steps.truncated.any()


@pytest.mark.parametrize("rows", [50_000, 500])
def test_a_csv_is_sized_before_it_is_loaded(rows, monkeypatch):
    Path("log.csv").write_text("episode,obs,action,reward" + ",," * 100 + "\n1,0,1,1" * rows)
    monkeypatch.setattr(machine, "available_memory", lambda: 10**6)
    monkeypatch.setattr(Table, "rows", None)
    with pytest.raises(upside.UsageError, match=r"loading log\.csv would need .* GB"):
        open_logs("log.csv", None)


@pytest.mark.parametrize("large", ["metadata", "infos"])
def test_a_minari_dataset_is_sized_before_it_is_loaded(large):
    write_one_action("minari", 0.0)
    if large == "infos":
        with h5py.File("logs/data/main_data.hdf5", "a") as file:
            file.create_dataset("episode_0/infos/map", (2, 10**7, 10**7), "f4", chunks=(1, 9, 9))
    else:
        metadata = Path("logs/data/metadata.json")
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_steps": 10**14}))
    with pytest.raises(upside.UsageError, match=r"loading logs would need [\d,.]+ GB"):
        open_logs("logs", None)


def test_without_an_environment_the_spaces_come_from_the_columns():
    Path("log.csv").write_text(
        "episode,obs_Level,obs_pipe_0,obs_pipe_1,action,reward\n1,5,1,2,0.5,1\n1,6,2,3,-2,0"
    )
    dataset = open_logs("log.csv", None)
    assert {key: leaf.shape for key, leaf in dataset.observation_space.items()} == {
        "level": (),
        "pipe": (2,),
    }
    assert dataset.action_space == spaces.Box(-2, 0.5, ())


@given(st.integers(0, 2**31))
def test_encoding_an_action_inverts_decoding(seed):
    space = Everything(discrete=True, continuous=True, pixels=False).action_space
    space.seed(seed)
    codec, action = ActionCodec(space), space.sample()
    assert_same(codec.members(codec.encode(action)[None])[0], dict(action), 1e-6)


def test_recorded_episodes_open_in_minari_with_exact_pixels_and_masks():
    def make():
        return Everything(discrete=True, continuous=True, pixels=True)

    seen = []

    def rule(observation, info):
        seen.append(observation)
        return make().action_space.sample() | {
            "door": int(info["action_mask"]["door"].argmax()) - 2
        }

    result = upside.record(make, rule, "logs", episodes=3)
    episodes = list(minari.MinariDataset("logs/data"))
    assert [episode.rewards.sum() for episode in episodes] == result.returns.tolist()
    steps = experience("logs", make(), origin=(1e12,), perception=Perception(), unit=(1.0,))
    assert_same(
        steps.time_step.images[0][:, 0],
        np.array([each["picture"].transpose(1, 2, 0) for each in seen]),
    )
    assert (steps.time_step.mask[:, 0, :6].argmax(-1) == steps.action[:, 0, 0]).all()
    with pytest.raises(upside.UsageError, match="not an empty folder"):
        upside.record(make, rule, "logs")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_from_minaris_own_collector_is_read_and_checked(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").absolute()))
    env, rewards = (
        minari.DataCollector(gym.make("Taxi-v4", max_episode_steps=5), record_infos=True),
        [],
    )
    for seed in range(3):
        env.reset(seed=seed)
        rewards += [env.step(step)[1] for step in range(5)]
    env.create_dataset("taxi/test-v0", algorithm_name="counting")
    steps = experience("taxi/test-v0", env)
    assert steps.reward.ravel().tolist() == rewards
    assert steps.truncated.sum() == 3 and not steps.time_step.mask.all()

    with h5py.File("store/taxi/test-v0/data/main_data.hdf5", "a") as file:
        file["episode_1/observations"].resize((5,))
    with pytest.raises(upside.UsageError, match="episode 1 has 5 observations for 5 steps, not 6"):
        experience("store/taxi/test-v0", env)
    metadata = Path("store/taxi/test-v0/data/metadata.json")
    metadata.write_text(metadata.read_text().replace('"action_space"', '"gone"'))
    with pytest.raises(upside.UsageError, match="does not record its spaces"):
        experience("taxi/test-v0", env)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["udrl", "udrl-advantage"])
def test_logs_alone_make_an_agent_that_takes_commands(name, capfd):
    assert run("record tasks:Collect --policy tasks:Moody --episodes 200 --out logs".split()) == 0
    capfd.readouterr()
    assert run(f"train --data logs --algo {name} --set log_epochs=80 --out run --json".split()) == 0
    assert json.loads(capfd.readouterr().out)["steps"] == 0
    agent = upside.load("run")
    assert agent.ranges == {"return": (0, 8)}
    assert [play(agent, Collect(), 0, desired_return=wanted)[1] for wanted in (1, 4, 7)] == [
        1,
        4,
        7,
    ]
    assert upside.evaluate(agent, Collect, episodes=8).mean >= 7


@pytest.mark.slow
def test_ppo_clones_the_logs_and_keeps_that_while_it_trains():
    def rule(observation):  # one that rewards alone would never teach, since all earn the same
        return (int(observation[0]) + 1) % 3

    upside.record(Counter, rule, "logs", episodes=100)
    agent = train(Counter, "ppo", data="logs", steps=0, out="run")
    expected = [rule([step]) for step in range(7)]
    for agent in (agent, resume("run", Counter, steps=4000)):  # noqa: B020
        actions = max((play(agent, Counter(), seed)[0] for seed in range(20)), key=len)
        assert actions == expected
    assert upside.load("run/last.safetensors").steps == 4096
    assert upside.record(Counter, "run", "again", episodes=5).lengths.sum() > 5


def test_a_dataset_takes_no_permissions_from_a_folder_that_anyone_can_write_to():
    Path("public").mkdir()
    Path("public").chmod(0o777)
    Path("usual").mkdir()
    upside.record("CartPole-v1", lambda observation: 0, "public/logs", episodes=1)
    assert Path("public/logs").stat().st_mode == Path("usual").stat().st_mode
    assert [path.name for path in Path("public").iterdir()] == ["logs"]


def test_logs_of_another_environment_are_refused_before_a_folder_is_made():
    upside.record(Collect, Moody, "logs", episodes=2)
    with pytest.raises(
        upside.UsageError, match=r"episode 0, step 1 has an observation of shape \(2,\)"
    ):
        train("CartPole-v1", data="logs", out="run")
    assert not Path("run").exists()
