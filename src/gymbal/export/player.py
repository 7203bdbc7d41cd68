"""An ONNX file as the policy of an Env."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.export.runtime import NEXT, Model, loses_fractions
from gymbal.transforms.samples import as_sample
from gymbal.transforms.spaces import flatten_spaces


class Player(Wrapper):
    """A wrapper whose `act` is an ONNX policy. As a wrapper, it sees every step that begins an episode.

    It keeps the graph's row state, and plays a chunk to its end, as `Chunked` does.
    """

    def __init__(self, env: Env, model: Model) -> None:
        super().__init__(env)
        spec, self._model = env.spec, model
        if spec.device is not None:
            raise UsageError(
                "an ONNX policy takes NumPy arrays: put gymbal.ToNumpy inside it, and ToTorch around it"
            )
        self._observations = Layout("observation", spec.observation_space)
        self._actions = Layout("action", spec.action_space)
        self._agents = np.arange(spec.rows) % len(spec.agents)
        shapes = {
            key: space.shape for key, space in flatten_spaces({"observation": spec.observation_space}).items()
        }
        shapes["agent"] = ()
        self._state = model.initial_state(spec.rows)
        for key, port in model.inputs.items():
            if key in shapes:
                port.require(key, shapes[key], "the simulator")
            elif key not in self._state:
                raise UsageError(f"{model.name} takes {key!r}, but the simulator gives {list(shapes)[:-1]}")
        wanted = [leaf.key for leaf in self._actions.leaves]
        if not model.outputs.keys() >= {*wanted}:
            raise UsageError(f"{model.name} gives {list(model.outputs)}, but the simulator takes {wanted}")
        zeros = {key: np.zeros((spec.rows, *shape)) for key, shape in shapes.items()}
        self._chunks = [chunk.copy() for chunk in self._as_chunks(model(zeros | self._state))]
        self.chunk = self._chunks[0].shape[1]
        """The number of actions for each observation."""
        self._played = np.full(spec.rows, self.chunk)

    def act(self, step: Step) -> Tree:
        """The actions for a Step of this wrapper."""
        acting, due = step.acting, step.acting & (self._played == self.chunk)
        if self._state or due.any():
            results = self._model(
                as_sample(self._observations, step.observation) | {"agent": self._agents} | self._state
            )
            for key, state in self._state.items():
                state[acting] = results[NEXT + key][acting]
            for kept, chunk in zip(self._chunks, self._as_chunks(results), strict=True):
                kept[due] = chunk[due]
            self._played[due] = 0
        at = np.arange(len(acting)), self._played % self.chunk
        self._played += acting
        return self._actions.build([chunk[at] for chunk in self._chunks])

    def on_step(self, step: Step) -> Step:
        self._played[step.first] = self.chunk
        for state in self._state.values():
            state[step.first] = 0
        return step

    def _as_chunks(self, results: dict[str, Array]) -> list[Array]:
        chunks = []
        for leaf in self._actions.leaves:
            y = results[leaf.key]
            if leaf.shape not in (y.shape[1:], y.shape[2:]) or loses_fractions(y.dtype, leaf.dtype):
                raise UsageError(
                    f"{self._model.name} gives {leaf.key} as {y.dtype} of shape {y.shape[1:]}, "
                    f"but the simulator takes {leaf.space}"
                )
            chunks.append(y[:, None] if y.shape[1:] == leaf.shape else y)
        if len({chunk.shape[1] for chunk in chunks}) > 1:
            raise UsageError(f"{self._model.name} gives chunks of unequal length")
        return chunks
