"""gymbal joins any simulator to any learner, through one exact contract for batches of worlds."""

from gymbal import transforms
from gymbal._evaluate import Report, evaluate
from gymbal._make import make
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import FormatError, GymbalError, SimulatorError, UsageError
from gymbal.core.policy import random_policy
from gymbal.core.records import Spec, Step, Transition
from gymbal.stats.load import load_stats
from gymbal.transforms.pipeline import Pipeline
from gymbal.wrappers.action_repeat import ActionRepeat
from gymbal.wrappers.bootstrap import Bootstrap
from gymbal.wrappers.convert import ToNumpy, ToTorch
from gymbal.wrappers.monitor import Monitor
from gymbal.wrappers.time_limit import TimeLimit
from gymbal.wrappers.transformed import Transformed
from gymbal.wrappers.versus import Versus
from gymbal.wrappers.video import Video

__version__ = "0.1.0"

__all__ = [
    "ActionRepeat",
    "AutoReset",
    "Bootstrap",
    "Env",
    "FormatError",
    "GymbalError",
    "Monitor",
    "Pipeline",
    "Report",
    "SimulatorError",
    "Spec",
    "Step",
    "TimeLimit",
    "ToNumpy",
    "ToTorch",
    "Transformed",
    "Transition",
    "UsageError",
    "Versus",
    "Video",
    "Wrapper",
    "evaluate",
    "load_stats",
    "make",
    "random_policy",
    "transforms",
]
