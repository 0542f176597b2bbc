"""The side of Stable-Baselines3, sb3-contrib and SBX in speed.py: LIBRARY THREADS WORK [ARGUMENTS].

Settings are the RL Zoo's, and rendering is off.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
    sync_envs_normalization,
)

sys.path.append(str(Path(__file__).parents[2] / "examples"))
LIBRARY, THREADS, WORK, *ARGUMENTS = sys.argv[1:]
torch.set_num_threads(int(THREADS))
library = importlib.import_module({"SB3": "stable_baselines3", "SBX": "sbx"}[LIBRARY])

PPO = {
    "LunarLander-v3": (
        16,
        1_000_000,
        dict(n_steps=1024, batch_size=64, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01),
    ),
    "CartPole-v1": (
        8,
        100_000,
        dict(
            n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3
        ),
    ),
    "Acrobot-v1": (16, 1_000_000, dict(n_steps=256, n_epochs=4, gae_lambda=0.94)),
    "Pendulum-v1": (4, 200_000, dict(n_steps=1024, gamma=0.9, learning_rate=1e-3)),
    # The zoo has no row for it. These are Upside's defaults, which were tuned with it in view.
    "Inventory-v0": (
        32,
        1_000_000,
        dict(
            n_steps=32,
            batch_size=256,
            n_epochs=8,
            gamma=0.995,
            gae_lambda=0.92,
            learning_rate=1e-3,
            ent_coef=0.005,
        ),
    ),
}
DQN = dict(
    learning_rate=6.3e-4,
    batch_size=128,
    buffer_size=50_000,
    learning_starts=0,
    target_update_interval=250,
    train_freq=4,
    gradient_steps=4,
    exploration_fraction=0.12,
    exploration_final_eps=0.1,
    policy_kwargs={"net_arch": [256, 256]},
)


class Masked(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped._mask()


def environments(name, count, seed=0):
    if name == "Inventory-v0":

        def make():
            return Masked(gym.wrappers.FlattenObservation(gym.make("inventory_env:Inventory-v0")))

        env = make_vec_env(make, count, seed)
    else:
        env = make_vec_env(name, count, seed, env_kwargs={"render_mode": None})
    return VecNormalize(env) if name in ("Acrobot-v1", "Inventory-v0") else env


def ppo(name, seed):
    lanes, _, settings = PPO[name]
    kind = (
        importlib.import_module("sb3_contrib").MaskablePPO
        if (name, LIBRARY) == ("Inventory-v0", "SB3")
        else library.PPO
    )
    exploring = (
        {"use_sde": True, "sde_sample_freq": 4} if (name, LIBRARY) == ("Pendulum-v1", "SB3") else {}
    )
    return kind("MlpPolicy", environments(name, lanes), seed=seed, **settings, **exploring)


def sac(name, seed):
    return library.SAC("MlpPolicy", environments(name, 1), learning_rate=1e-3, seed=seed)


class Until(BaseCallback):
    """Upside's rule: glance at 16 episodes now and then, and confirm on 100 more."""

    def __init__(self, name, target):
        super().__init__()
        self.env, self.target = environments(name, 16, 2**30), target
        self.next_check, self.reached = 2000, False

    def play(self, episodes):
        evaluate = evaluate_policy
        if type(self.model).__name__ == "MaskablePPO":
            evaluate = importlib.import_module(
                "sb3_contrib.common.maskable.evaluation"
            ).evaluate_policy
        if isinstance(self.env, VecNormalize):
            sync_envs_normalization(self.training_env, self.env)
        return map(np.array, evaluate(self.model, self.env, episodes, return_episode_rewards=True))

    def _on_rollout_start(self):
        if self.num_timesteps >= self.next_check:
            returns, lengths = self.play(16)
            # A step of evaluation costs SAC far less than one of training.
            pause = 4 * lengths.sum() if hasattr(self.model, "n_epochs") else 1000
            self.next_check = self.num_timesteps + pause
            if returns.mean() >= self.target:
                returns, _ = self.play(100)
                self.reached = bool(returns.mean() - 0.129 * returns.std(ddof=1) >= self.target)

    def _on_step(self):
        return not self.reached


def until(algorithm, name, target, seed):
    model, rule = globals()[algorithm](name, int(seed)), Until(name, float(target))
    model.learn(2 * PPO[name][1], rule)
    return {"reached": rule.reached, "steps": model.num_timesteps}


def pace(model, warm_up, steps):
    model.learn(warm_up)
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(steps, reset_num_timesteps=False)
    return {"seconds": (time.perf_counter() - start) / (model.num_timesteps - before)}


def ars():
    from sb3_contrib import ARS
    from sb3_contrib.common.vec_env import AsyncEval

    model = ARS(
        "LinearPolicy",
        VecNormalize(environments("Swimmer-v5", 1), norm_reward=False),
        n_delta=8,
        n_top=8,
        seed=0,
    )
    spread = (
        AsyncEval([lambda: environments("Swimmer-v5", 1)] * int(THREADS), model.policy)
        if THREADS != "1"
        else None
    )
    times = []
    update = model._do_one_update
    model._do_one_update = lambda *a: (
        update(*a),
        times.append((time.perf_counter(), model.num_timesteps)),
    )
    torch.set_num_threads(1)
    model.learn(32_000, async_eval=spread)
    return {"seconds": (times[-1][0] - times[0][0]) / (times[-1][1] - times[0][1])}


def take_cover():
    import vizdoom.gymnasium_wrapper  # noqa: F401

    env = gym.make("VizdoomTakeCover-v1", frame_skip=4)
    env = gym.wrappers.TransformObservation(
        env, lambda seen: seen["screen"], env.observation_space["screen"]
    )
    return gym.wrappers.GrayscaleObservation(
        gym.wrappers.ResizeObservation(env, (84, 84)), keep_dim=True
    )


def pixels(device="cpu"):
    spread = {"vec_env_cls": SubprocVecEnv} if THREADS != "1" else {}
    env = VecFrameStack(make_vec_env(take_cover, 8, **spread), 4)
    model = library.PPO("CnnPolicy", env, n_steps=128, batch_size=256, n_epochs=4, device=device)
    return pace(model, 1, 1024)


def act():
    model, observation = ppo("LunarLander-v3", 0), np.zeros(8, np.float32)
    model.predict(observation, deterministic=True)
    start = time.perf_counter()
    for _ in range(3000):
        model.predict(observation, deterministic=True)
    return {"seconds": (time.perf_counter() - start) / 3000}


def start():
    class First(BaseCallback):
        def _on_step(self):
            return False

    ppo("LunarLander-v3", 0).learn(1, First())
    return {"at": time.time()}


WORKS = {
    "until": until,
    "ppo": lambda: pace(ppo("LunarLander-v3", 0), 16_384 * (LIBRARY == "SBX"), 16_384),
    "dqn": lambda: pace(
        library.DQN("MlpPolicy", environments("LunarLander-v3", 1), seed=0, **DQN), 200, 1500
    ),
    "sac": lambda: pace(sac("Pendulum-v1", 0), 150, 400),
    "es": ars,
    "pixels": pixels,
    "act": act,
    "start": start,
}
if __name__ == "__main__":
    print(json.dumps(WORKS[WORK](*ARGUMENTS)))
