import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.slow]


def save_policy(shape, width, chunk):
    """A linear policy as policy.onnx, and as a function. `chunk` is the shape of its action."""
    import onnx

    weights = np.random.default_rng(0).normal(size=(width, np.prod(chunk))).astype(np.float32)
    sizes = ",".join(map(str, shape)), ",".join(map(str, chunk))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        policy (float[N,{sizes[0]}] observation) => (float[N,{sizes[1]}] action) {{
            flat = Flatten(observation)
            product = MatMul(flat, weights)
            shape = Constant <value_ints = [-1,{sizes[1]}]> ()
            action = Reshape(product, shape)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "policy.onnx")
    return lambda sample: (sample["observation"].ravel() @ weights).reshape(-1, chunk[-1])


def commands(pipeline, policy, **options):
    frames, sent = np.random.default_rng(1).uniform(-1, 1, (2, 7, 2)).astype(np.float32), []
    with gymbal.Controller(pipeline, policy, **options) as robot:
        for episode in frames:
            robot.reset()
            sent += [robot({"observation": frame})["action"] for frame in episode]
    return sent


def test_a_bare_policy_and_an_exported_graph_keep_the_history_the_bounds_and_the_rotations():
    function = save_policy((3, 2), 6, (5, 5))
    spaces = {"observation": Box(-1, 1, (2,)), "action": Box(-1, 1, (5,))}
    stages = [T.Stack("observation", 3), T.Rotation("action", "quat_xyzw", "quat_wxyz", start=1)]
    pipeline, options = gymbal.Pipeline(stages, spaces), {"execute": 3, "ensemble": 0.1, "max_change": 1.5}
    gymbal.to_onnx(pipeline, "robot.onnx")
    expected = commands(pipeline, function, **options)
    np.testing.assert_allclose(commands(pipeline, "policy.onnx", **options), expected, atol=1e-5)
    np.testing.assert_allclose(commands(None, "robot.onnx", **options), expected, atol=1e-5)
    with pytest.raises(gymbal.UsageError, match="has a pipeline in it already"):
        gymbal.Controller(pipeline, "robot.onnx")


def test_a_single_action_is_a_chunk_of_one_and_a_sensor_must_fit_its_input():
    function = save_policy((2,), 2, (3,))
    np.testing.assert_allclose(commands(None, "policy.onnx"), commands(None, function), atol=1e-5)
    with gymbal.Controller(None, "policy.onnx") as robot:
        for sensors, message in (
            ({"state": [0, 0]}, "observation is missing"),
            ({"observation": [0]}, "shape"),
        ):
            with pytest.raises(gymbal.ControlError, match=message):
                robot(sensors)


def test_the_inverse_in_an_exported_graph_does_not_hide_a_policy_that_overflows():
    save_policy((2,), 2, (40,))
    spaces = {"observation": Box(-1, 1, (2,)), "action": Box(-1, 1, (40,))}
    gymbal.to_onnx(gymbal.Pipeline([T.Clip("action")], spaces), "robot.onnx")
    robot = gymbal.Controller(None, "robot.onnx")
    with robot, pytest.raises(gymbal.ControlError, match=r"the policy returned (infinity|NaN) in action"):
        robot({"observation": [3e38, 0]})


def test_a_policy_that_also_predicts_the_next_observation_still_gets_the_sensors():
    import onnx

    text = """<ir_version: 8, opset_import: ["": 18]>
        policy (float[N,1] observation) => (float[N,1] action, float[N,1] next_observation) {
            action = Neg(observation)
            next_observation = Identity(observation)
        }"""
    onnx.save(onnx.parser.parse_model(text), "policy.onnx")
    with gymbal.Controller(None, "policy.onnx") as robot:
        assert [robot({"observation": [x]})["action"].item() for x in (1.0, 2.0)] == [-1, -2]
