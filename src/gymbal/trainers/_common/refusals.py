"""What learners cannot take exactly, and the way out of each."""

from __future__ import annotations

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec


def declares_mask(spec: Spec) -> bool:
    """`legal` may rule out any action, as is known before the first step."""
    return spec.masked and not spec.mask_is_optional


def refuse_mask(user: str, way_out: str = "") -> UsageError:
    way_out = way_out or "use a learner that takes masks, such as MaskablePPO through to_sb3"
    return UsageError(f"this env has a `legal` mask, which {user} has no way to pass on: {way_out}")


def require_all_legal(legal: Array | None, user: str, way_out: str = "") -> None:
    """For each step of an env whose mask is optional, where the learner gets none."""
    if legal is not None and not has_all(legal):
        raise refuse_mask(user, way_out)


def require_one_world(spec: Spec, user: str) -> None:
    if spec.num_envs != 1:
        raise UsageError(f"{user} takes one world, not {spec.num_envs}: make the env with num_envs=1")


def check_name(name: object) -> None:
    """That under which an env is registered with a learner, or None."""
    if not (name is None or (isinstance(name, str) and name)):
        raise UsageError(f"name must be a string that is not empty, not {name!r}")
