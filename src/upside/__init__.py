"""Fast reinforcement learning for your own Gymnasium environment.

Names load on first use, so that the command's help and worker processes start without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upside.agent import Agent as Agent
    from upside.agent import load as load
    from upside.algorithms.a2c import A2C as A2C
    from upside.algorithms.dqn import DQN as DQN
    from upside.algorithms.es import ES as ES
    from upside.algorithms.ppo import PPO as PPO
    from upside.algorithms.reinforce import REINFORCE as REINFORCE
    from upside.algorithms.sac import SAC as SAC
    from upside.algorithms.udrl import UDRL as UDRL
    from upside.algorithms.udrl_advantage import AdvantageUDRL as AdvantageUDRL
    from upside.algorithms.wann import WANN as WANN
    from upside.api import evaluate as evaluate
    from upside.api import export as export
    from upside.api import record as record
    from upside.api import resume as resume
    from upside.api import sweep as sweep
    from upside.api import train as train
    from upside.api import watch as watch
    from upside.core.commands import Command as Command
    from upside.core.errors import EnvironmentFault as EnvironmentFault
    from upside.core.errors import OutOfRange as OutOfRange
    from upside.core.errors import UpsideError as UpsideError
    from upside.core.errors import UpsideWarning as UpsideWarning
    from upside.core.errors import UsageError as UsageError
    from upside.core.options import EvaluationOptions as EvaluationOptions
    from upside.core.options import Options as Options
    from upside.core.protocols import Env as Env
    from upside.core.protocols import Outcome as Outcome
    from upside.core.reports import Evaluation as Evaluation
    from upside.core.reports import Sweep as Sweep
    from upside.envs.games import PooledFrames as PooledFrames
    from upside.studies import compare as compare
    from upside.studies import resume_study as resume_study
    from upside.studies import tune as tune
    from upside.studies import write_report as write_report

_MODULES = {
    "algorithms.a2c": ["A2C"],
    "algorithms.ppo": ["PPO"],
    "algorithms.reinforce": ["REINFORCE"],
    "algorithms.udrl": ["UDRL"],
    "algorithms.udrl_advantage": ["AdvantageUDRL"],
    "algorithms.dqn": ["DQN"],
    "algorithms.sac": ["SAC"],
    "algorithms.es": ["ES"],
    "algorithms.wann": ["WANN"],
    "api": ["evaluate", "export", "record", "resume", "sweep", "train", "watch"],
    "studies": ["compare", "resume_study", "tune", "write_report"],
    "core.commands": ["Command"],
    "core.errors": ["EnvironmentFault", "OutOfRange", "UpsideError", "UpsideWarning", "UsageError"],
    "core.options": ["EvaluationOptions", "Options"],
    "core.protocols": ["Env", "Outcome"],
    "core.reports": ["Evaluation", "Sweep"],
    "envs.games": ["PooledFrames"],
    "agent": ["Agent", "load"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
