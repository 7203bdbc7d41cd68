"""A small ACT with random weights, in LeRobot's own loop, under Chunked and under a Controller."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import gymbal
from gymbal import transforms as T
from tests.test_docs import EXAMPLES

pytestmark = pytest.mark.slow
STATE, CAMERA, CHUNK, STEPS = "observation.state", "observation.images.top", 5, 7


class Table(gymnasium.Env):
    """Random pictures and joints, under the names of LeRobot's simulators."""

    observation_space = Dict(
        pixels=Dict(top=Box(0, 255, (32, 40, 3), np.uint8)), agent_pos=Box(-9, 9, (3,), np.float64)
    )
    action_space = Box(-99, 99, (3,))

    def __init__(self):
        self.actions, self.rng = [], np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.sense(), {}

    def step(self, action):
        self.actions.append(np.array(action))
        self.steps += 1
        return self.sense(), 0, False, self.steps == STEPS, {}

    def sense(self):
        picture = self.rng.integers(256, size=(32, 40, 3), dtype=np.uint8)
        return {"pixels": {"top": picture}, "agent_pos": self.rng.normal(size=3)}


def drive(act, begin):
    """The actions of two episodes."""
    table = Table()
    for _ in range(2):
        begin()
        seen, _ = table.reset()
        for _ in range(STEPS):
            seen, *_ = table.step(act(seen))
    return table.actions


@pytest.mark.parametrize(("execute", "ensemble"), [(3, None), (1, 0.01), (1, -0.5)])
def test_act_gives_the_actions_that_it_does_in_lerobot(execute, ensemble):
    pytest.importorskip("lerobot", reason="LeRobot is absent")
    import torch
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.envs.utils import preprocess_observation
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

    torch.manual_seed(0)
    config = ACTConfig(
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (3,)),
            CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 32, 40)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (3,))},
        **{"chunk_size": CHUNK, "n_action_steps": execute, "temporal_ensemble_coeff": ensemble},
        **{
            "dim_model": 32,
            "n_heads": 2,
            "dim_feedforward": 32,
            "n_encoder_layers": 1,
            "n_decoder_layers": 2,
        },
        **{"use_vae": False, "pretrained_backbone_weights": None, "device": "cpu"},
    )
    shapes = {STATE: (3,), CAMERA: (3, 1, 1), "action": (3,)}
    stats = {
        key: {"mean": torch.rand(shape), "std": torch.rand(shape) / 2 + 0.2} for key, shape in shapes.items()
    }
    act, (before, after) = ACTPolicy(config), make_pre_post_processors(config, dataset_stats=stats)
    before.save_pretrained("."), after.save_pretrained(".")
    expected = drive(
        lambda seen: after(act.select_action(before(preprocess_observation(seen))))[0].numpy(), act.reset
    )
    assert np.ptp(expected, axis=0).min() > 0.01

    names = T.Rename({"observation.pixels": "observation.images", "observation.agent_pos": STATE})
    pipeline = gymbal.Pipeline([names, gymbal.Pipeline.from_lerobot(".", raw=True)])
    first_frame = before(preprocess_observation(Table().sense()))

    def as_batch(step):
        seen = step.observation
        return {STATE: torch.from_numpy(seen["state"]), CAMERA: torch.from_numpy(seen["images"]["top"])}

    with gymbal.Transformed(gymbal.make(Table), pipeline) as env:
        for key, x in as_batch(env.reset()).items():
            torch.testing.assert_close(x, first_frame[key], rtol=0, atol=0)

    class Queued:
        def __call__(self, step):
            return act.select_action(as_batch(step)).numpy()

        def reset_rows(self, mask):
            act.reset()

    def simulate(env, policy):
        with env:
            gymbal.evaluate(env, policy, 2)
            return env.get_attr("actions")[0]

    def on_robot(sample):
        return act.predict_action_chunk({key: torch.from_numpy(x)[None] for key, x in sample.items()})[0]

    np.testing.assert_array_equal(
        simulate(gymbal.Transformed(gymbal.make(Table), pipeline), Queued()), expected
    )
    chunked = gymbal.Chunked(gymbal.make(Table), CHUNK, pipeline, execute, ensemble)
    simulated = simulate(chunked, lambda step: act.predict_action_chunk(as_batch(step)).numpy())
    # LeRobot averages before it unnormalises, which rounds differently.
    np.testing.assert_allclose(simulated, expected, rtol=0, atol=0 if ensemble is None else 1e-6)
    if ensemble == 0.01:
        (block,), manual, table = EXAMPLES["reference/robot.md#a-lerobot-checkpoint"], {}, Table()
        exec(block.code, manual)
        manual["score"](act, ".", gymbal.make(table))
        np.testing.assert_array_equal(table.actions, simulated)
    with gymbal.Controller(pipeline, on_robot, execute, ensemble) as robot:

        def command(seen):
            sensors = {
                "observation.pixels.top": seen["pixels"]["top"],
                "observation.agent_pos": seen["agent_pos"],
            }
            return robot(sensors)["action"]

        np.testing.assert_array_equal(drive(command, robot.reset), simulated)
