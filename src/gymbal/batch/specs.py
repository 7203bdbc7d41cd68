"""One Spec for several parts of a batch, and what a Spec rules out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_device
from gymbal.batch.spaces import cover, differ_only_in_bounds
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec

_MUST_AGREE = ("action_space", "agents", "agent_action_spaces", "turn_based", "masked", "device")


def require_every_row(spec: Spec, user: str) -> None:
    if spec.first_ready:
        raise UsageError(
            f"{user} needs an answer from every world at every step: make the env without wait_for"
        )


def join_specs(specs: Sequence[Spec], start: int = 0) -> Spec:
    """The Spec of these parts side by side. `start` numbers their first world in an error."""
    head, world = specs[0], start
    for spec in specs:
        _require_agreement(head, spec, f"world {start}", f"world {world}")
        world += spec.num_envs
    own_spaces = None
    if any(spec.agent_observation_spaces for spec in specs):
        own_spaces = tuple(cover([spec.observation_space_of(name) for spec in specs]) for name in head.agents)
    limits = [spec.max_episode_steps for spec in specs]
    return replace(
        head,
        num_envs=world - start,
        observation_space=cover([spec.observation_space for spec in specs]),
        agent_observation_spaces=own_spaces,
        reward_space=_widest([spec.reward_space for spec in specs]),
        max_episode_steps=None if None in limits else max(limit or 0 for limit in limits),
        mask_is_optional=all(spec.mask_is_optional for spec in specs),
        holds_departed=any(spec.holds_departed for spec in specs),
        counts_episodes=any(spec.counts_episodes for spec in specs),
        learns=any(spec.learns for spec in specs),
        changed_keys=tuple(dict.fromkeys(key for spec in specs for key in spec.changed_keys)),
        reward_gain=head.reward_gain if all(spec.reward_gain == head.reward_gain for spec in specs) else 0.0,
        first_ready=any(spec.first_ready for spec in specs),
        can_reseed=all(spec.can_reseed for spec in specs),
        can_pause=all(spec.can_pause for spec in specs),
        can_idle=all(spec.can_idle for spec in specs),
        can_reset=all(spec.can_reset for spec in specs),
    )


def require_fit(part: Spec, before: Spec, batch: Spec) -> None:
    """Raise UsageError unless a rebuilt `part` can take the place of the one `before` it in `batch`."""
    join_specs([before, part])
    if cover([batch.observation_space, part.observation_space]) != batch.observation_space:
        raise UsageError(
            f"a rebuilt simulator has the observation_space {part.observation_space}, "
            f"which the batch's {batch.observation_space} does not cover"
        )


def _require_agreement(head: Spec, spec: Spec, first: str, other: str) -> None:
    def require(agrees: bool, name: str, ours: object, theirs: object) -> None:
        if not agrees:
            raise UsageError(
                f"the worlds of a batch must agree in {name}, but {first} has {ours} and {other} has {theirs}"
            )

    ours, theirs = head.observation_space, spec.observation_space
    require(differ_only_in_bounds(ours, theirs), "observation_space", ours, theirs)
    for name in _MUST_AGREE:
        ours, theirs = getattr(head, name), getattr(spec, name)
        require(ours is theirs or ours == theirs, name, ours, theirs)
    for agent in head.agents if head.agent_observation_spaces or spec.agent_observation_spaces else ():
        ours, theirs = head.observation_space_of(agent), spec.observation_space_of(agent)
        require(differ_only_in_bounds(ours, theirs), "agent_observation_spaces", ours, theirs)


def _widest(rewards: Sequence[Any]) -> Any:
    if all(each is rewards[0] or each == rewards[0] for each in rewards):
        return rewards[0]
    return spaces.Box(min(float(each.low) for each in rewards), max(float(each.high) for each in rewards), ())


def on_device(array: Array, spec: Spec) -> Tensor:
    """A NumPy array in the library and on the device of a batch."""
    return array if spec.device is None else to_device(array, spec.device)
