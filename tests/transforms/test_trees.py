import json

import numpy as np
import pytest
from gymnasium.spaces import Box

from gymbal import transforms as T
from tests.transforms.catalog import SHARED, needs_shared

SPACES = {
    f"observation.{name}": Box(-np.inf, np.inf, (5 * n,), float)
    for name, n in {"agents": 5, "data": 6, "distance": 1}.items()
}


@needs_shared
def test_two_frames_match_the_recorded_output_of_flatlands_baseline():
    case = json.loads((SHARED / "cases/flatland_tree.json").read_text())["two_frames"]
    episode = {key: np.array([frame[key.split(".")[1]] for frame in case["frames"]], float) for key in SPACES}
    np.testing.assert_allclose(
        T.tree_pipeline().bind(SPACES).replay(episode)["observation"][1], case["output"], atol=1e-7
    )


@pytest.mark.parametrize("convention", ["range", "library"])
@pytest.mark.parametrize("memory", [1, 2, 5])
def test_its_space_says_what_it_gives(memory, convention):
    pipeline = T.tree_pipeline(memory, convention).bind(SPACES)
    out = pipeline.stream()({key: np.full(space.shape, -np.inf) for key, space in SPACES.items()})
    assert pipeline.output_spaces == {"observation": Box(-1, 1, (60 * memory,))}
    np.testing.assert_array_equal(out["observation"], np.full(60 * memory, -1, np.float32), strict=True)
