"""Errors for what a learner cannot take exactly, each with its way out."""

from __future__ import annotations

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.core.errors import ActionError, UsageError
from gymbal.core.spec import Spec


def declares_mask(spec: Spec) -> bool:
    """Whether it is known before the first step that `legal` may rule out any action."""
    return spec.masked and not spec.mask_is_optional


def refuse_mask(user: str, way_out: str = "") -> UsageError:
    way_out = way_out or "use a learner that takes masks, such as MaskablePPO through to_sb3"
    return UsageError(f"this env has a `legal` mask, which {user} has no way to pass on: {way_out}")


def with_advice(error: ActionError, advice: str) -> ActionError:
    """The same error, with `advice` on how a learner gets the mask if the action was illegal."""
    return ActionError(f"{error}. {advice}", error.world, True) if error.is_illegal else error


def require_all_legal(legal: Array | None, user: str, way_out: str = "") -> None:
    """Refuse a step whose optional mask rules something out, where the learner gets no mask."""
    if legal is not None and not has_all(legal):
        raise refuse_mask(user, way_out)


def require_one_world(spec: Spec, user: str) -> None:
    if spec.num_envs != 1:
        raise UsageError(f"{user} takes one world, not {spec.num_envs}: make the env with num_envs=1")


def check_name(name: object) -> None:
    """Check the name, if any, under which an env is registered with a learner."""
    if not (name is None or (isinstance(name, str) and name)):
        raise UsageError(f"name must be a string that is not empty, not {name!r}")
