"""torch and JAX. A GPU is used too, where there is one."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from tests.transforms.catalog import STATS, VECTOR, assert_same, build, draw, every_case

LONG_CASES = {"rotation", "pose", "angles", "discretize", "pad and slice", "threshold"}
"""These run only under jit, since outside it JAX compiles each of their many operations alone."""


def devices():
    import torch

    return ["cpu", *["cuda"] * torch.cuda.is_available()]


def without_synchronisation():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Strict(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
            if function is torch.ops.aten.index.Tensor:  # it waits only for a mask
                waits = any(index is not None and index.dtype == torch.bool for index in args[1])
            assert not waits, f"{function} waits for the device"
            return function(*args, **(kwargs or {}))

    return Strict()


def without_float64(*device_types):
    """Within this, devices of these types refuse that dtype, as Apple's do."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for x in filter(torch.is_tensor, tree_leaves(result)):
                if x.dtype == torch.float64 and x.device.type in device_types:
                    raise TypeError(f"{function}: this device has no float64")
            return result

    return NoFloat64()


def assert_close(theirs, ours):
    assert theirs.keys() == ours.keys()
    for key, expected in ours.items():
        # A library may fuse a product and a sum, which can tip a pixel that lies halfway.
        slack = 1 if expected.dtype == np.uint8 else 1e-6 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(np.asarray(theirs[key], float), expected, rtol=0, atol=slack)


@pytest.mark.needs("torch")
def test_the_strict_mode_catches_a_wait():
    import torch

    for wait in (lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero, lambda x: bool(x.any())):
        with pytest.raises(AssertionError, match="waits"), without_synchronisation():
            wait(torch.ones(2))


@pytest.mark.needs("torch")
@every_case
def test_torch_gives_the_same_on_its_device_and_never_waits_for_it(name):
    import torch

    pipeline = build(name)
    sample, first, valid = draw(pipeline.spaces, (4,)), np.arange(4) == 0, np.arange(4) < 3
    # The meta device holds no numbers, so `.cpu()` and `.numpy()` fail there.
    for device in (*devices(), "meta"):
        ours, theirs = pipeline.stream(4), pipeline.stream(4)
        tensors = {key: torch.from_numpy(x).to(device) for key, x in sample.items()}
        for masks in ((), (first, valid)):
            expected, masks_there = [ours(sample, *masks)], [torch.from_numpy(m).to(device) for m in masks]
            with without_synchronisation():
                results = [theirs(tensors, *masks_there)]
                if pipeline.inverse_kind != "absent":
                    results.append(theirs.inverse(results[0]))
                    expected.append(ours.inverse(expected[0]))
            for result, wanted in zip(results, expected, strict=True):
                for key, y in result.items():
                    assert (y.device.type, str(y.dtype)) == (device, f"torch.{wanted[key].dtype}")
                if device != "meta":
                    assert_close({key: y.cpu() for key, y in result.items()}, wanted)


@pytest.mark.needs("jax")
@every_case
def test_jax_gives_the_same_also_under_jit(name):
    import jax

    pipeline = build(name)
    sample = draw(pipeline.spaces, (4,))
    with jax.enable_x64(sample["x"].dtype == np.float64):
        arrays, expected = jax.tree.map(jax.numpy.asarray, sample), pipeline.replay(sample)
        is_long = name in LONG_CASES
        for run in [jax.jit(pipeline.replay)] + [pipeline.replay] * (not is_long):
            result = run(arrays)
            assert all(isinstance(y, jax.Array) for y in result.values())
            assert_close(result, expected)
        if pipeline.inverse_kind != "absent":
            inverse = jax.jit(pipeline.inverse) if is_long else pipeline.inverse
            assert_close(inverse(jax.tree.map(jax.numpy.asarray, expected)), pipeline.inverse(expected))


@pytest.mark.needs("jax")
def test_jax_learns_in_float64_though_it_has_only_float32():
    import jax

    data = (1000 + np.random.default_rng(0).normal(0, 0.01, (60, 2))).astype(np.float32)
    pipeline = gymbal.Pipeline([T.RunningNormalize("x")], spaces={"x": Box(-np.inf, np.inf, (2,))})
    for part in np.split(data, 3):
        pipeline.update({"x": jax.numpy.asarray(part)})
    np.testing.assert_allclose(pipeline.transforms[0].stats["x"]["std"], data.astype(float).std(0), rtol=1e-9)
    assert_close(pipeline({"x": jax.numpy.asarray(data)}), pipeline({"x": data}))


@pytest.mark.needs("torch")
def test_fixed_transforms_pass_gradients_both_ways():
    import torch

    stages = [
        T.Normalize("x", STATS),
        T.Clip("x", -100, 100),
        T.Scale("x", 3),
        T.Rescale("x"),
        T.Flatten("x"),
    ]
    pipeline = gymbal.Pipeline(stages, spaces={"x": VECTOR})
    with torch.inference_mode():
        pipeline({"x": torch.ones(3)})
    x = torch.tensor([[1, 0.005, 100.5]], requires_grad=True)
    (slope,) = torch.autograd.grad(pipeline({"x": x})["x"].sum(), x)
    np.testing.assert_allclose(slope[0], 2 / (VECTOR.high - VECTOR.low), rtol=1e-4)
    y = torch.zeros(1, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(pipeline.inverse({"x": y})["x"].sum(), y)
    np.testing.assert_allclose(slope[0], (VECTOR.high - VECTOR.low) / 2, rtol=1e-4)


@pytest.mark.needs("torch")
def test_pictures_pass_gradients():
    import torch

    stages = [
        T.Resize("x", 4, "letterbox"),
        T.Crop("x", 3),
        T.Grayscale("x", keep_dim=True),
        T.ChannelsFirst("x"),
    ]
    pipeline = gymbal.Pipeline(stages, spaces={"x": Box(-9, 9, (5, 7, 3), np.float64)})
    x = torch.linspace(0, 1, 105, dtype=torch.float64).reshape(5, 7, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: pipeline({"x": x})["x"], x)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_a_dataloaders_workers(start):
    import torch

    pipeline = build("running")
    batches = [draw(pipeline.spaces, (4,), seed) for seed in range(2)]
    batches.append({key: torch.from_numpy(x) for key, x in batches[0].items()})
    expected = [pipeline(batch) for batch in batches]
    loader = torch.utils.data.DataLoader(
        batches, batch_size=None, collate_fn=pipeline, num_workers=1, multiprocessing_context=start
    )
    for result, wanted in zip(loader, expected, strict=True):
        assert_same({"x": np.asarray(result["x"])}, {"x": np.asarray(wanted["x"])})


class DeviceEnv(gymbal.Wrapper):
    """It plays back some steps as tensors."""

    def __init__(self, env, steps, device):
        import dataclasses

        import torch

        super().__init__(env)
        self.spec = dataclasses.replace(env.spec, device=device)
        names = [
            field.name for field in dataclasses.fields(gymbal.Step) if field.name not in ("legal", "info")
        ]
        self.steps = [
            gymbal.Step(**{name: torch.from_numpy(getattr(step, name)).to(device) for name in names})
            for step in steps
        ]

    def step(self, actions, *, where=None):
        self.actions = actions
        return self.steps.pop(0)


@pytest.mark.needs("torch")
def test_an_env_on_a_device_learns_the_same_without_waiting():
    import torch

    def stack():
        return [
            T.Rescale("action"),
            T.RunningNormalize("observation"),
            T.Stack("observation", 2),
            T.NormalizeReward(),
        ]

    def play(env):
        steps = [env.reset(seed=0)]
        for time in range(12):
            steps.append(env.step(np.zeros((3, 1), np.float32), where=[True, True, time % 3 > 0]))
            if steps[-1].world_done.any():
                steps.append(env.reset(where=steps[-1].world_done))
        return steps

    raw = gymbal.make("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 5})
    recorded, expected = play(raw), play(gymbal.Transformed(raw, stack(), learn=True))
    for device in devices():
        env = gymbal.Transformed(DeviceEnv(raw, recorded, device), stack(), learn=True)
        actions = torch.full((3, 1), 0.5, device=device)
        with without_synchronisation():
            steps = [env.step(actions) for _ in recorded]
        assert env.env.actions.tolist() == [[1.0]] * 3
        for step, wanted in zip(steps, expected, strict=True):
            assert_close(
                {0: step.observation.cpu(), 1: step.reward.cpu()}, {0: wanted.observation, 1: wanted.reward}
            )


@pytest.mark.needs("torch")
def test_learning_in_inference_mode_leaves_gradients_possible():
    import torch

    pipeline, x = (
        gymbal.Pipeline([T.RunningNormalize("x")], {"x": Box(0, 9, ())}),
        torch.ones(1, requires_grad=True),
    )
    with torch.inference_mode():
        pipeline.update({"x": torch.tensor([0.0, 4.0])})
    assert torch.autograd.grad(pipeline({"x": x})["x"], x)[0] == 0.5


@pytest.mark.needs("torch")
def test_a_stream_takes_its_masks_for_the_arrays_that_it_reads():
    import torch

    stream = gymbal.Pipeline([T.Stack("x", 2)], {"x": Box(0, 9, ())}).stream(2)
    stream({"x": [1, 1], "other": torch.ones(2)})
    assert stream({"x": [2, 2], "other": torch.ones(2)}, [False, True])["x"].tolist() == [[1, 2], [2, 2]]
    with pytest.raises(gymbal.UsageError, match="another array library"):
        stream({"x": torch.ones(2)})


@pytest.mark.needs("jax")
def test_what_keeps_state_is_refused_under_jit_and_stays_unharmed():
    import jax

    spaces, x = {"x": Box(-9, 9, (1,)), "action": Box(-9, 9, (1,))}, jax.numpy.ones((1, 1))
    pipeline = gymbal.Pipeline([T.Relative("action", "x"), T.RunningNormalize("x"), T.Stack("x", 2)], spaces)
    pipeline.update({"x": [[1], [3]]})
    stream = pipeline.stream(1)
    stream({"x": x})
    for call in stream, stream.inverse, pipeline.update:
        key = "action" if call == stream.inverse else "x"
        for traced in (lambda x, c=call, k=key: c({k: x})), (lambda _, c=call, k=key: c({k: x})):
            with pytest.raises(gymbal.UsageError, match=r"jax\.jit"):
                jax.jit(traced)(x)
    assert stream({"x": 3 * x})["x"].ravel().tolist() == [-1, 1]


@pytest.mark.needs("jax")
@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_a_jitted_pipeline_follows_what_is_learned_later(library):
    import jax

    xp = np if library == "numpy" else jax.numpy
    pipeline = gymbal.Pipeline([T.RunningNormalize("x")], {"x": Box(-9, 9, (1,))})
    jitted, sample = jax.jit(lambda sample: pipeline(sample)), {"x": np.float32([[3]])}
    for batch, expected in ([[1], [3]], 1), ([[4], [4]], 0):
        pipeline.update({"x": xp.asarray(batch, np.float32)})
        assert jitted(sample)["x"].item() == pipeline(sample)["x"].item() == expected


@pytest.mark.needs("torch")
def test_a_device_without_float64_learns_as_well_as_one_with_it():
    import torch

    spaces, rng = {"x": Box(-np.inf, np.inf, (2,))}, np.random.default_rng(0)
    theirs, ours = (gymbal.Pipeline([T.RunningNormalize("x")], spaces) for _ in range(2))
    for pipeline in theirs, ours:  # float32 could not count on from here
        pipeline.transforms[0].set_state({"x": np.array([[2.0**25 + 1] * 2, [1000.001] * 2, [3000.0] * 2])})
    for x in rng.normal(1000, 0.01, (50, 1, 2)).astype(np.float32):
        ours.update({"x": x})
        with without_float64("meta", "cpu"):
            theirs.update({"x": torch.from_numpy(x)})
            y = theirs({"x": torch.from_numpy(x)})
    assert_close(y, ours({"x": x}))
    for name, value in ours.transforms[0].stats["x"].items():
        np.testing.assert_allclose(theirs.transforms[0].stats["x"][name], value, rtol=1e-11)

    raw = gymbal.make("Pendulum-v1", 3)
    steps = [raw.reset(seed=0), *(raw.step(np.ones((3, 1), np.float32)) for _ in range(5))]
    host = gymbal.Transformed(raw, [T.RunningNormalize("observation"), T.NormalizeReward()], learn=True)
    expected = [host.reset(seed=0), *(host.step(np.ones((3, 1), np.float32)) for _ in range(5))][-1]
    for device in "meta", "cpu":
        stages = [T.RunningNormalize("observation"), T.NormalizeReward()]
        env = gymbal.Transformed(DeviceEnv(raw, steps, device), stages, learn=True)
        with without_float64("meta", "cpu"), without_synchronisation():
            last = [env.step(None) for _ in steps][-1]
    assert_close({0: last.observation, 1: last.reward}, {0: expected.observation, 1: expected.reward})
