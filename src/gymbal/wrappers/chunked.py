"""`Chunked`: several actions for one observation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.specs import require_every_row, require_host
from gymbal.core.arguments import check_int, check_where
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.transforms.base import Transform
from gymbal.transforms.spaces import require_small
from gymbal.wrappers.multi_step import MultiStep
from gymbal.wrappers.transformed import Transformed


class Chunked(MultiStep):
    """A wrapper that takes actions `[rows, n, ...]`, plays them one by one, and adds up the rewards.

    Every frame goes forward through `pipeline`, and a chunk goes back once, so `Relative` anchors all of it
    on the observation that it answers. A world drops the rest of its chunk when it ends or an agent joins.

    >>> import gymbal
    >>> with Chunked(gymbal.make("MountainCar-v0"), 3) as env:
    ...     _ = env.reset(seed=0)
    ...     env.spec.action_space, env.step([[0, 2, 2]]).reward.tolist()
    (MultiDiscrete([3 3 3]), [-3.0])
    """

    unsaved_attributes = ("pipeline", "_raw_check", "_check")  # `_frames` is a layer, and saves the pipeline

    def __init__(self, env: Env, n: int, pipeline: Transform | Sequence[Transform] | None = None) -> None:
        require_env(env, "Chunked")
        self._n, spec = check_int("n", n, 1), env.spec
        require_host(spec, "Chunked")
        require_every_row(spec, "Chunked")
        if spec.turn_based:
            raise UsageError("Chunked cannot take turns: to move again would be illegal")
        if spec.masked and (spec.agent_action_spaces or not spec.mask_is_optional):
            raise UsageError("Chunked cannot take an action mask, which says nothing of later steps")
        if len(spec.agents) > 1 and not spec.can_pause:
            raise UsageError("Chunked needs worlds that can pause, for an agent who joins")
        self._raw_check = ActionCheck(_in_chunks(spec, self._n))
        self._frames = _Frames(env, [] if pipeline is None else pipeline)
        super().__init__(env, self._frames, self._n)
        self.pipeline = self._frames.pipeline
        self.spec = _in_chunks(self.spec, self._n)
        self._check = ActionCheck(self.spec)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        read = self.row_state["acting"] & chosen.repeat(len(self.spec.agents))
        chunk = self._frames.raw_chunk(self._check, actions, read)
        # Were a later action refused, the worlds would have moved already.
        leaves, build = self._raw_check(chunk, read, None), self._raw_check.layout.build
        return self._play((build([leaf[:, time] for leaf in leaves]) for time in range(self._n)), chosen)


class _Frames(Transformed):
    """The pipeline's forward half. `Chunked` has inverted the actions already."""

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        return actions

    raw_chunk = Transformed._raw_actions_of


def _in_chunks(spec: Spec, n: int) -> Spec:
    own = spec.agent_action_spaces
    return replace(
        spec,
        action_space=_repeated(spec.action_space, n),
        agent_action_spaces=own and tuple(_repeated(space, n) for space in own),
        masked=False,
        mask_is_optional=False,
    )


def _repeated(space: Any, n: int) -> Any:
    """Gymnasium would make a Box of a MultiDiscrete or a MultiBinary, and a Box's bounds do not bind."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _repeated(part, n)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_repeated(part, n) for part in space)
    require_small(shape := (n, *space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(
            np.full(shape, space.nvec), space.dtype, start=np.full(shape, space.start)
        )
    return spaces.MultiBinary(shape) if isinstance(space, spaces.MultiBinary) else batch_space(space, n)
