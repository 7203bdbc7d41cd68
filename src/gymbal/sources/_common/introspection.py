"""Functions that read a simulator's wrappers, classes and metadata."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gymbal.core.spec import Spec

_INNER = ("env", "_env", "_environment", "aec_env")
"""Where the wrappers of Gym, dm_control, DI-engine, Acme, ManiSkill and PettingZoo keep what they wrap."""


def layers_of(env: Any) -> list[Any]:
    """`env` and all that it wraps, the outermost first, whatever their classes."""
    layers = [env]
    for layer in layers:
        held = (own_attribute(layer, name) for name in _INNER)
        inner = next((x for x in held if hasattr(x, "step") and hasattr(x, "reset")), None)
        if inner is not None and not any(inner is known for known in layers):
            layers.append(inner)
    return layers


def layers_to_unwrapped(env: Any) -> list[Any]:
    """The layers as far as `env.unwrapped`, which may itself hold a further env."""
    core = env.unwrapped
    return [*takewhile(lambda layer: layer is not core, layers_of(env)), core]


def wrappers_of(env: Any, wrapper: Any) -> Iterator[Any]:
    """The outer layers, as far as they are of the class `wrapper`."""
    while isinstance(env, wrapper):
        yield env
        env = env.env


def name_of(env: Any) -> str:
    """The classes of the layers, and the id if there is one, as in `TimeLimit(CartPoleEnv 'CartPole-v1')`."""
    layers = layers_of(env)
    ids = [getattr(own_attribute(layers[-1], "spec"), "id", None)]
    ids += [metadata_of(layer).get("name") for layer in reversed(layers)]  # PettingZoo's
    label = next((f" {each!r}" for each in ids if isinstance(each, str)), "")
    return "(".join(type(layer).__name__ for layer in layers) + label + ")" * (len(layers) - 1)


def versions_of(env: Any) -> dict[str, str]:
    """The versions of the packages that define the layers, and the objects that those hold."""
    held = [x for layer in layers_of(env) for x in (layer, *getattr(layer, "__dict__", {}).values())]
    classes = {base for each in held for base in type(each).__mro__}
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in classes}
    packages -= {"gymbal", "pygame", "__main__", *sys.stdlib_module_names}
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(packages)}
    return {name: version for name, version in found.items() if isinstance(version, str)}


def is_a(simulator: object, *classes: str) -> bool:
    """`isinstance` for classes named as `module:Class`. Only a loaded module can have instances."""
    places = (each.partition(":") for each in classes)
    return any(isinstance(simulator, getattr(sys.modules.get(at), name, ())) for at, _, name in places)


def own_attribute(layer: Any, name: str) -> Any:
    """An attribute that is not forwarded from further in, or None. It may be in a slot."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def metadata_of(env: Any) -> Mapping[str, Any]:
    """The simulator's metadata, which is empty if it has none. robosuite's is None."""
    metadata = getattr(env, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


def offers_pictures(env: Any) -> bool:
    """Whether the metadata lists the render mode "rgb_array", under Gymnasium's key or old Gym's."""
    return any("rgb_array" in (metadata_of(env).get(key) or ()) for key in ("render_modes", "render.modes"))


def with_inner_facts(spec: Spec, simulator: Any) -> Spec:
    """`spec`, with the facts of the gymbal Env inside `simulator`, if a trainer adapter has made that."""
    inner = getattr(getattr(simulator, "unwrapped", None), "gymbal_spec", None)
    if not isinstance(inner, Spec):
        return spec
    return replace(spec, counts_episodes=inner.counts_episodes, learns=inner.learns)
