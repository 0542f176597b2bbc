"""A ready-made vector environment as lanes, in any of the three autoreset modes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from upside.core.codec import MASK_KEY, Codec
from upside.core.errors import UsageError
from upside.core.reports import Episode
from upside.core.spaces import row_of
from upside.envs.lane import Lane, env_name, fault, unpack_reset, unpack_step
from upside.envs.step_buffer import NO_SEED, StepBuffer


def is_vector(env: Any) -> bool:
    return hasattr(env, "single_action_space") or _is_envpool(env)


def _is_envpool(env: Any) -> bool:
    return hasattr(env, "async_reset") and hasattr(env, "all_env_ids")


def lane_count(env: Any) -> int:
    return len(env) if _is_envpool(env) else int(env.num_envs)


def _info_row(infos: Mapping[str, Any], index: int, lanes: int) -> dict[str, Any]:
    """Take one lane's `info`. The entry "_name" flags the lanes that have "name"."""
    row = {}
    for key, value in infos.items():
        flags = infos.get(f"_{key}")
        if str(key).startswith("_") or (flags is not None and not flags[index]):
            continue
        if isinstance(value, Mapping):
            row[key] = _info_row(value, index, lanes)
        elif np.shape(value)[:1] == (lanes,):
            row[key] = value[index]
    return row


class VectorLanes:
    """Gives the same transitions in every mode. A lane is not `running` on a filler step.

    No lane of a vector environment can wait or restart alone. So they all
    restart together, and a lane that has no episode to play takes throwaway legal actions.
    """

    independent = False

    def __init__(self, env: Any, codec: Codec) -> None:
        self._env, self._codec, count = env, codec, lane_count(env)
        self.buffer = StepBuffer(codec.spec, count)
        self.local = [Lane(index, codec, self.buffer) for index in range(count)]
        # Idle lanes keep their masks apart, since the buffer still shows how their episodes ended.
        spare = StepBuffer(codec.spec, count)
        self._idle = [Lane(index, codec, spare) for index in range(count)]
        mode = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
        inner = getattr(env, "unwrapped", env)
        self._of_copies = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        # Some classes write their mode into metadata that others share.
        self._mode = AutoresetMode(getattr(inner, "autoreset_mode", mode))
        if self._mode is AutoresetMode.NEXT_STEP and getattr(inner, "shared_memory", None) is False:
            raise UsageError(
                "without shared_memory, AsyncVectorEnv still resets itself after a reset of ours. "
                "Give it shared_memory=True or another autoreset_mode, or give a function that "
                "makes one environment."
            )
        self._has_method = self._of_copies and all(inner.call("has_wrapper_attr", "action_masks"))
        self._started = False
        # Lanes whose episode we cut and could not reset. They idle until it really ends.
        self._stranded = np.zeros(count, bool)
        self._filler = np.zeros(count, bool)  # lanes whose next step only resets them
        self._rng = np.random.default_rng(0)

    def restart(self) -> None:
        self.buffer.clear()
        self._started = False

    def advance(self) -> list[Episode]:
        stepping = self._started
        self._where: str | Lane = "in a vector environment"
        try:
            return self._step() if stepping else self._reset()
        except Exception as error:
            where = self._where
            if isinstance(where, Lane):
                action = self.buffer.action[where.index, None]
                where = where.where(self._codec.actions.members(action)[0])
            failure = fault(env_name(self._env), "step" if stepping else "reset", error, where)
            raise failure from failure.__cause__

    def _reset(self) -> list[Episode]:
        seeds = np.maximum(self.buffer.next_seed, 0).tolist()
        seeding = {} if _is_envpool(self._env) else {"seed": seeds if self._of_copies else seeds[0]}
        starts = self._rows(*unpack_reset(self._env.reset(**seeding)))
        self._started, self._stranded[:], self._filler[:] = True, False, False
        for lane, start in zip(self.local, starts, strict=True):
            self._begin(lane, *start)
        return []

    def _step(self) -> list[Episode]:
        buffer, actions = self.buffer, self._codec.actions
        for index in np.flatnonzero(~buffer.running).tolist():
            buffer.action[index] = actions.sample(self._idle[index].sensor.mask, self._rng)
        observations, rewards, terminated, truncated, infos = unpack_step(
            self._env.step(actions.decode(buffer.action))
        )
        ended = np.logical_or(terminated, truncated)
        buffer.taken[~self._filler] += 1
        rows, finished = self._rows(observations, infos), []
        for lane, (observation, info) in zip(self.local, rows, strict=True):
            index = lane.index
            if buffer.running[index]:
                if ended[index] and self._mode is AutoresetMode.SAME_STEP:
                    observation, info = infos["final_obs"][index], info.get("final_info", {})
                lane.steps += 1
                self._where = lane
                flags = bool(terminated[index]), bool(truncated[index])
                lane.absorb((observation, rewards[index], *flags, info))
                if episode := lane.publish():
                    finished.append(episode)

        self._stranded[[episode.lane for episode in finished]] = True
        self._stranded &= ~ended
        resetting = ended & (self._mode is AutoresetMode.DISABLED)
        if self._mode is AutoresetMode.DISABLED or (
            self._of_copies and self._env is self._env.unwrapped
        ):
            resetting, self._stranded[:] = resetting | self._stranded, False
        if self._stranded.any() and not buffer.running.any():
            return finished + self._reset() if (buffer.next_seed != NO_SEED).any() else finished
        if resetting.any():
            starts = self._rows(*unpack_reset(self._env.reset(options={"reset_mask": resetting})))
            rows = [
                new if reset else old
                for reset, new, old in zip(resetting, starts, rows, strict=True)
            ]
        self._filler = ended & (self._mode is AutoresetMode.NEXT_STEP)
        for index in np.flatnonzero(~buffer.running & ~self._filler).tolist():
            self._begin(self.local[index], *rows[index])
        return finished

    def _rows(
        self, observations: Any, infos: Mapping[str, Any]
    ) -> list[tuple[Any, dict[str, Any]]]:
        count = len(self.local)
        rows = [(row_of(observations, i), _info_row(infos, i, count)) for i in range(count)]
        if self._has_method:
            for (_, info), mask in zip(rows, self._env.unwrapped.call("action_masks"), strict=True):
                info.setdefault(MASK_KEY, mask)
        return rows

    def _begin(self, lane: Lane, observation: Any, info: dict[str, Any]) -> None:
        seed = int(self.buffer.next_seed[lane.index])
        if seed != NO_SEED and not self._stranded[lane.index]:
            self._where = f"lane {lane.index}, at the start of an episode"
            lane.begin(seed, observation, info)
            self.buffer.seeded[lane.index] = True
        else:
            self._idle[lane.index].look(observation, info, over=False)

    def close(self) -> None:
        """Leave the environment open: it belongs to whoever made it."""
