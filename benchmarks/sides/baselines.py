"""The side of Stable-Baselines3, sb3-contrib and SBX: LIBRARY THREADS WORK [ARGUMENTS].

Settings are the RL Zoo's, and rendering is off.
"""

import contextlib
import importlib
import json
import sys
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import evaluation, vec_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

HERE = Path(__file__).parent
LIBRARY, THREADS, WORK, *ARGUMENTS = sys.argv[1:]
ZOO = tomllib.loads((HERE / "zoo.toml").read_text())
# The zoo has no row for it. These are the settings that `upside tune` found for it.
ZOO["Inventory-v0"] = {"ppo": {"steps": 1_000_000, "n_envs": 32, "normalize": True, "n_steps": 16, "batch_size": 256, "n_epochs": 8, "gamma": 0.95, "gae_lambda": 0.9, "learning_rate": 1.7e-3, "ent_coef": 0.03}}  # fmt: skip
ENOUGH_SECONDS = 2.0

sys.path.append(str(HERE.parents[1] / "examples"))
torch.set_num_threads(int(THREADS))
library = importlib.import_module({"SB3": "stable_baselines3", "SBX": "sbx"}[LIBRARY])


class Masked(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped._mask()


def warehouse():
    return Masked(gym.wrappers.FlattenObservation(gym.make("inventory_env:Inventory-v0")))


def environments(name, count, normalize, seed):
    if name == "Inventory-v0":
        env = make_vec_env(warehouse, count, seed)
    else:
        env = make_vec_env(name, count, seed, env_kwargs={"render_mode": None})
    return vec_env.VecNormalize(env) if normalize else env


def zoo_model(algorithm, name, seed=0, **changes):
    settings = ZOO[name][algorithm] | changes
    env = environments(name, settings.pop("n_envs", 1), settings.pop("normalize", False), seed)
    if settings.pop("linear", False):
        settings["learning_rate"] = lambda left, rate=settings["learning_rate"]: left * rate
    unused = ["score", "steps"] + ["use_sde", "sde_sample_freq"] * (LIBRARY == "SBX")
    settings = {"policy": "MlpPolicy"} | {k: v for k, v in settings.items() if k not in unused}
    if algorithm == "es" or (name, LIBRARY) == ("Inventory-v0", "SB3"):
        contrib = importlib.import_module("sb3_contrib")
        kind = contrib.ARS if algorithm == "es" else contrib.MaskablePPO
    else:
        kind = getattr(library, algorithm.upper())
    return kind(env=env, seed=seed, **settings)


class Until(BaseCallback):
    """Upside's rule: glance at 16 episodes now and then, and confirm on 100 more."""

    def __init__(self, name, normalize, target):
        super().__init__()
        self.env, self.target = environments(name, 16, normalize, 2**30), target
        self.first, self.last_check, self.pause, self.reached = None, 1000, 0, False

    def play(self, episodes):
        module = evaluation
        if type(self.model).__name__ == "MaskablePPO":
            module = importlib.import_module("sb3_contrib.common.maskable.evaluation")
        if isinstance(self.env, vec_env.VecNormalize):
            vec_env.sync_envs_normalization(self.training_env, self.env)
        played = module.evaluate_policy(self.model, self.env, episodes, return_episode_rewards=True)
        return map(np.array, played)

    def _on_rollout_start(self):
        if not (episodes := list(self.model.ep_info_buffer)):
            return
        # A step of evaluation costs SAC and DQN far less than one of training.
        replays = hasattr(self.model, "replay_buffer")
        now = np.mean([episode["r"] for episode in episodes[-4 if replays else -32 :]])
        self.first = now if self.first is None else self.first
        near = now >= self.first + 0.8 * (self.target - self.first)
        if self.num_timesteps >= self.last_check * (1 if near else 2) + self.pause:
            returns, lengths = self.play(16)
            self.last_check, self.pause = self.num_timesteps, 500 if replays else 4 * lengths.sum()
            if returns.mean() >= self.target:
                returns, _ = self.play(100)
                self.reached = bool(returns.mean() - 0.129 * returns.std(ddof=1) >= self.target)

    def _on_step(self):
        return not self.reached


def until(algorithm, name, target, seed):
    model, row = zoo_model(algorithm, name, int(seed)), ZOO[name][algorithm]
    rule = Until(name, row.get("normalize"), float(target))
    model.learn(2 * row["steps"], rule)
    return {"reached": rule.reached, "steps": model.num_timesteps}


def seconds_a_step(model, **arguments):
    """Time whole iterations, from the end of the first update."""
    name = "_do_one_update" if hasattr(model, "n_delta") else "train"
    update, marks = getattr(model, name), []

    def marked(*positional, **named):
        update(*positional, **named)
        now = time.perf_counter(), model.num_timesteps
        if not marks:  # the first update compiles, or warms the caches
            marks.append(now)
        elif now[0] > marks[0][0] + ENOUGH_SECONDS:
            raise StopIteration((now[0] - marks[0][0]) / (now[1] - marks[0][1]))

    setattr(model, name, marked)
    try:
        model.learn(10**7, **arguments)
    except StopIteration as stop:
        return {"seconds": [stop.value]}


def pace(algorithm, name):
    if algorithm != "es":
        early = {"learning_starts": 100} if algorithm in ("dqn", "sac") else {}
        return seconds_a_step(zoo_model(algorithm, name, **early))
    model, spread = zoo_model(algorithm, name), None
    if THREADS != "1":  # ARS spends further cores on processes
        torch.set_num_threads(1)
        makers = [lambda: environments(name, 1, False, 0)] * int(THREADS)
        spread = importlib.import_module("sb3_contrib.common.vec_env").AsyncEval(
            makers, model.policy
        )
    with contextlib.closing(spread or model.env):
        return seconds_a_step(model, async_eval=spread)


def take_cover():
    import vizdoom.gymnasium_wrapper  # noqa: F401

    env = gym.make("VizdoomTakeCover-v1", frame_skip=4)
    screen = env.observation_space["screen"]
    env = gym.wrappers.TransformObservation(env, lambda seen: seen["screen"], screen)
    env = gym.wrappers.ResizeObservation(env, (84, 84))
    return gym.wrappers.GrayscaleObservation(env, keep_dim=True)


def pixels(device="cpu"):
    spread = {"vec_env_cls": vec_env.SubprocVecEnv} if THREADS != "1" else {}
    with contextlib.closing(vec_env.VecFrameStack(make_vec_env(take_cover, 8, **spread), 4)) as env:
        settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "device": device}
        return seconds_a_step(library.PPO("CnnPolicy", env, **settings))


def act():
    model, observation = zoo_model("ppo", "LunarLander-v3"), np.zeros(8, np.float32)
    model.predict(observation, deterministic=True)
    start = time.perf_counter()
    for _ in range(3000):
        model.predict(observation, deterministic=True)
    return {"seconds": [(time.perf_counter() - start) / 3000]}


def start():
    zoo_model("ppo", "LunarLander-v3").learn(1, lambda *_: False)
    return {"at": time.time()}


if __name__ == "__main__":
    print(json.dumps(globals()[WORK](*ARGUMENTS)))
