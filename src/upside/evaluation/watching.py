"""Showing an agent in a window, or writing a video of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from upside.agent import Agent
from upside.core.errors import UsageError, import_extra
from upside.core.options import WatchOptions
from upside.core.reports import Episode
from upside.envs.lane import close, env_name
from upside.envs.source import resolve
from upside.evaluation.evaluator import evaluation_seeds
from upside.evaluation.playing import Commanded, moments
from upside.evaluation.saved import recorded_environment, task_for
from upside.storage.files import output_file, replacing
from upside.task.task import Task

_FASTEST_GIF = 50  # frames a second; viewers slow down anything faster
_GIF = "-f gif -vf fps={},split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_MP4 = "-f mp4 -c:v libx264 -preset veryfast -pix_fmt yuv420p -vf pad=ceil(iw/2)*2:ceil(ih/2)*2"


class CannotRender(UsageError):
    """The environment draws no pictures."""


def _rendering(agent: Agent, env: Any, options: WatchOptions, mode: str) -> Task:
    """Open the environment so that it renders, by its `render_mode` argument if it takes one."""
    if env is None:
        env, options = recorded_environment(agent.folder, options)
    source = resolve(env, options)
    sample = source.make() if source.make else source.instance
    name, modes = env_name(sample), getattr(sample, "metadata", {}).get("render_modes", ())
    if source.factory and isinstance(sample, gym.Env) and not source.factory.holds(sample):
        close(sample, used=False)
    own = type(getattr(sample, "unwrapped", sample))
    if not issubclass(own, gym.Env) or own.render is gym.Env.render:
        raise CannotRender(f"{name} has no render method, so there is nothing to show")
    if agent.folder and source.make:
        with task_for(agent, env, options):  # says what has changed since the run
            pass
    wanted = mode if mode in modes else "rgb_array"
    if wanted in modes and source.takes("render_mode"):
        kwargs = (options.env_kwargs or {}) | {"render_mode": wanted}
        source = resolve(env, options.replace(env_kwargs=kwargs))
    if wanted != mode:
        make = source.make or (lambda: sample)
        source = dataclasses.replace(source, make=functools.partial(_in_a_window, make))
    task = Task(source, agent.codec.perception, options)
    task.adopt(agent.codec)
    return task


def _in_a_window(make: Any) -> gym.Env[Any, Any]:
    env = make()
    if env.render_mode != "rgb_array" or "render_fps" not in env.metadata:
        raise CannotRender(
            f'{env_name(env)} needs render_mode="rgb_array" and a render_fps in its metadata'
        )
    return gym.wrappers.HumanRendering(env)


class _Video:
    """Passes frames to FFmpeg as they come, so that a long video takes no more memory."""

    def __init__(self, path: Path, gif: bool) -> None:
        # Its own writer would fork, which is unsafe once JAX runs.
        self._program = import_extra("imageio_ffmpeg", "video", "Writing a video").get_ffmpeg_exe()
        self._path, self._gif = path, gif
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, env: gym.Env[Any, Any]) -> None:
        frame = env.render()
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise CannotRender(
                f'{env_name(env)}.render() gave no RGB picture. It needs render_mode="rgb_array".'
            )
        if self._process is None:
            self._shape, rate = frame.shape, env.metadata.get("render_fps") or 30
            given = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {frame.shape[1]}x{frame.shape[0]}"
            wanted = _GIF.format(min(rate, _FASTEST_GIF)) if self._gif else _MP4
            command = [
                self._program,
                *f"{given} -r {rate} -i - {wanted}".split(),
                f"file:{self._path}",
            ]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE)
        if frame.shape != self._shape:
            raise UsageError(
                f"{env_name(env)}.render() changed its size from {self._shape} to {frame.shape}"
            )
        assert self._process.stdin
        self._process.stdin.write(frame[..., :3].astype(np.uint8).tobytes())

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            if self._process.returncode:
                raise OSError("FFmpeg could not write the video")


@contextlib.contextmanager
def _filming(name: str | None) -> Iterator[_Video | None]:
    if name is None:
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & set(
            os.environ
        ):
            raise UsageError(
                "there is no display for a window. Write a file with --video agent.mp4"
            )
        yield None
        return
    path = output_file(name, ".mp4", ".gif")
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")
    with (
        replacing(path) as draft,
        contextlib.closing(_Video(draft, path.suffix.lower() == ".gif")) as video,
    ):
        yield video


def watch(
    agent: Agent, env: Any, options: WatchOptions, most_steps: int | None = None
) -> list[Episode]:
    """Play the first episodes of an evaluation, and return those that ended."""
    player, played = Commanded(agent, options), list[Episode]()
    mode = "human" if options.video is None else "rgb_array"
    with _filming(options.video) as video, _rendering(agent, env, options, mode) as task:
        playing = moments(task, player, evaluation_seeds(options.episodes, options.seed))
        with contextlib.closing(playing):
            for moment in itertools.islice(playing, most_steps):
                if video:
                    video.add(moment.lane.env)
                played += filter(None, [moment.finished])
    return played
