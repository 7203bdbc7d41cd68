"""ManiSkill's PickCube through AutoReset, beside its own vector env. It needs no Vulkan driver."""

from contextlib import closing
from itertools import cycle

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal.cli.timing import Runner, gymbal_runner, measure_rates


def main(rounds: int) -> None:
    import torch
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    from tests.sources.robots import pick_cube

    torch.set_num_threads(1)
    with gymbal.make(pick_cube) as env, closing(ManiSkillVectorEnv(pick_cube())) as theirs:
        ours, actions = gymbal_runner(env)
        theirs.reset(seed=0)
        runners = {"gymbal": ours, "ManiSkillVectorEnv": Runner(theirs.step, cycle(actions), 1)}
        report("PickCube-v1, 1 world on the CPU", measure_rates(runners, rounds, SECONDS))
