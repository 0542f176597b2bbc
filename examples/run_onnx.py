"""Play one episode from an exported agent, with only onnxruntime and Gymnasium installed.

upside export runs/a --onnx agent.onnx
python run_onnx.py agent.onnx inventory_env:Inventory-v0 [SEED [DESIRED_RETURN]]
"""

import os
import sys

import gymnasium as gym
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or it sends usage reports
import onnxruntime

TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}

file, name, *rest = sys.argv[1:]
session, env = onnxruntime.InferenceSession(file), gym.make(name)
inputs = {each.name: each for each in session.get_inputs()}
observation, info = env.reset(seed=int(rest[0]) if rest else None)

# NaN asks for nothing, and the state starts as zeros.
values = dict.fromkeys(inputs, np.nan) | {"desired_return": float(rest[1]) if rest[1:] else np.nan}
values["state"] = np.zeros(inputs["state"].shape if "state" in inputs else 0)
total, reward, over = 0.0, 0.0, False
while not over:
    values |= observation if isinstance(observation, dict) else {"observation": observation}
    values |= {"reward": reward, **{f"info.{key}": value for key, value in info.items()}}
    if "action_mask" in info:
        values["action_mask"] = info["action_mask"]
    if "noise" in inputs:
        values["noise"] = np.random.random(inputs["noise"].shape)
    feed = {
        key: np.asarray(values[key], TYPES.get(kind.type, kind.type[7:-1]))
        for key, kind in inputs.items()
    }
    action, *state = session.run(None, feed)
    values["state"] = state[0] if state else None
    observation, reward, terminated, truncated, info = env.step(action[()])
    total, over = total + reward, terminated or truncated
print(total)
