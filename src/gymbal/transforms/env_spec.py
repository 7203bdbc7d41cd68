"""Binding a pipeline to the spec of an Env, and the spec that a model then sees."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gymnasium import spaces

from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.text import require_no_text
from gymbal.transforms.base import Transform, all_or_nothing, plan_of
from gymbal.transforms.plan import Plan
from gymbal.transforms.spaces import ANY_REWARD, ROOTS, ShapedText, Space, Spaces, root_of, under


def bind_to_env(pipeline: Transform, spec: Spec, learn: bool) -> tuple[Plan, Spec]:
    """The plan for the Env's steps, and its spec after the pipeline. If this raises, nothing is bound."""
    if spec.device is not None:
        require_no_text(spec.observation_space, "a pipeline on a device (put it inside ToTorch or ToJax)")
    given = dict(zip(ROOTS, (spec.observation_space, spec.action_space, spec.reward_space), strict=True))
    # Two simulators of one task may differ in what they declare of its rewards. The first bounds stay.
    reward = (pipeline.spaces or {}).get("reward", spec.reward_space)
    if reward.shape == () and reward.dtype == spec.reward_space.dtype:
        given["reward"] = reward
    with all_or_nothing(pipeline):
        for stage in pipeline._plan.stages:
            stage.check_env(spec)
        plan = plan_of(pipeline.bind(given))
        output_spec = _output_spec(plan, spec, given)
        learns = spec.learns or (learn and pipeline.learns)
        return plan.for_control(), replace(output_spec, learns=learns)


def _output_spec(plan: Plan, spec: Spec, given: Spaces) -> Spec:
    after = plan.output_spaces
    if strays := [key for key in after if root_of(key) not in ROOTS and key not in plan.input_spaces]:
        raise UsageError(f"an Env has no place for {strays}: name them like 'observation.{strays[0]}'")
    for root in ROOTS:
        if not under(root, after):
            raise UsageError(f"the pipeline leaves no {root}: its keys are {list(after)}")
    observation, action, reward = (_nest_spaces(root, after, space) for root, space in given.items())
    if reward.shape != ():
        raise UsageError(f"a reward is one number for each row, but the pipeline makes it {reward}")
    if spec.masked and action != spec.action_space:
        raise UsageError(f"`legal` is a mask for {spec.action_space}, so the action cannot become {action}")
    changed = [key for link in plan.links for key in link.writes if root_of(key) in ROOTS]
    changed_roots = set(map(root_of, changed))
    if given["reward"] != spec.reward_space:
        reward = ANY_REWARD if "reward" in changed_roots else spec.reward_space
    gain = spec.reward_gain
    for link in plan.links:
        if "reward" in link.writes:
            gain *= link.stage.linear_gain or 0.0
    return replace(
        spec,
        observation_space=observation,
        action_space=action,
        reward_space=reward,
        # An agent's own space says nothing of what a stage has written.
        agent_observation_spaces=None if "observation" in changed_roots else spec.agent_observation_spaces,
        agent_action_spaces=None if "action" in changed_roots else spec.agent_action_spaces,
        changed_keys=tuple(dict.fromkeys([*spec.changed_keys, *changed])),
        reward_gain=gain,
    )


def _nest_spaces(key: str, flat: Spaces, model: Space = None) -> Space:
    """The space of all that `flat` has under `key`.

    What is left of the space `model` keeps its names and its order, and a Tuple stays one while its
    parts count from 0.
    """
    names = under(key, flat)
    if names == [key]:
        return flat[key].plain() if isinstance(flat[key], ShapedText) else flat[key]
    if key in names:
        raise UsageError(f"{key} cannot be both one array and a nest, as in {names}")
    is_tuple = isinstance(model, spaces.Tuple)
    known: dict[Any, Space] = {}
    if isinstance(model, spaces.Dict | spaces.Tuple):
        known = dict(enumerate(model)) if isinstance(model, spaces.Tuple) else model.spaces
    groups: dict[Any, Spaces] = {part: {} for part in known}
    for name in names:
        # The name of a known part may itself hold dots.
        holders = [part for part in known if under(f"{key}.{part}", [name])]
        part = max(holders, key=lambda each: len(str(each)), default=name[len(key) + 1 :].partition(".")[0])
        groups.setdefault(part, {})[name] = flat[name]
    parts = {part: _nest_spaces(f"{key}.{part}", own, known.get(part)) for part, own in groups.items() if own}
    if is_tuple and list(parts) == list(range(len(parts))):
        return spaces.Tuple(parts.values())
    return spaces.Dict([(str(part) if is_tuple else part, space) for part, space in parts.items()])
