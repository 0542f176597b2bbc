"""Stable-Baselines3's side of `lander_speed.py`: the zoo's PPO on LunarLander, rendering off."""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

steps, threads, episodes = map(int, sys.argv[1:])
torch.set_num_threads(threads)
env = make_vec_env("LunarLander-v3", 16, seed=0, env_kwargs={"render_mode": None})
zoo = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98}
model = PPO("MlpPolicy", env, ent_coef=0.01, seed=0, **zoo)
start = time.perf_counter()
model.learn(steps)
seconds = time.perf_counter() - start
mean = float(evaluate_policy(model, env, episodes)[0]) if episodes else None
print(json.dumps({"steps": model.num_timesteps, "seconds": seconds, "mean": mean}))
