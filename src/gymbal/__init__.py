"""gymbal joins any simulator to any learner, through one exact contract for batches of worlds."""

from gymbal import transforms
from gymbal._make import make
from gymbal._policy import random_policy
from gymbal.checks.examine import check
from gymbal.checks.findings import Finding
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env
from gymbal.core.errors import (
    ControlError,
    FormatError,
    GymbalError,
    SimulatorError,
    SnapshotError,
    UsageError,
)
from gymbal.core.snapshot import Snapshot
from gymbal.core.spec import Spec
from gymbal.core.status import is_evaluating
from gymbal.core.step import Step, Transition
from gymbal.core.wrapper import Wrapper
from gymbal.datasets.compute import compute_stats
from gymbal.datasets.dataset import Dataset
from gymbal.datasets.read import read_episodes
from gymbal.datasets.record import Record
from gymbal.datasets.writer import DatasetWriter
from gymbal.evaluation.play import evaluate
from gymbal.evaluation.report import Comparison, Report, compare
from gymbal.export.onnx import to_onnx
from gymbal.robot.controller import Controller
from gymbal.stats.load import load_stats
from gymbal.trainers.ding import to_ding
from gymbal.trainers.gymnasium import to_gymnasium
from gymbal.trainers.jax import to_jax
from gymbal.trainers.pettingzoo import to_pettingzoo
from gymbal.trainers.rllib import to_rllib
from gymbal.trainers.rsl_rl import to_rsl_rl
from gymbal.trainers.sb3 import to_sb3
from gymbal.trainers.tianshou import to_tianshou
from gymbal.trainers.torchrl import to_torchrl
from gymbal.transforms.pipeline import Pipeline
from gymbal.wrappers.action_repeat import ActionRepeat
from gymbal.wrappers.bootstrap import Bootstrap
from gymbal.wrappers.chunked import Chunked
from gymbal.wrappers.convert import ToJax, ToNumpy, ToTorch
from gymbal.wrappers.monitor import Monitor
from gymbal.wrappers.randomize import Randomize
from gymbal.wrappers.time_limit import TimeLimit
from gymbal.wrappers.transformed import Transformed
from gymbal.wrappers.versus import Versus
from gymbal.wrappers.video import Video

__version__ = "0.1.0"

__all__ = [
    "ActionRepeat",
    "AutoReset",
    "Bootstrap",
    "Chunked",
    "Comparison",
    "ControlError",
    "Controller",
    "Dataset",
    "DatasetWriter",
    "Env",
    "Finding",
    "FormatError",
    "GymbalError",
    "Monitor",
    "Pipeline",
    "Randomize",
    "Record",
    "Report",
    "SimulatorError",
    "Snapshot",
    "SnapshotError",
    "Spec",
    "Step",
    "TimeLimit",
    "ToJax",
    "ToNumpy",
    "ToTorch",
    "Transformed",
    "Transition",
    "UsageError",
    "Versus",
    "Video",
    "Wrapper",
    "check",
    "compare",
    "compute_stats",
    "evaluate",
    "is_evaluating",
    "load_stats",
    "make",
    "random_policy",
    "read_episodes",
    "to_ding",
    "to_gymnasium",
    "to_jax",
    "to_onnx",
    "to_pettingzoo",
    "to_rllib",
    "to_rsl_rl",
    "to_sb3",
    "to_tianshou",
    "to_torchrl",
    "transforms",
]
