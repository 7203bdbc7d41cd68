"""`Wrapper`: an Env around another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import Seed
from gymbal.core.env import Env, require_env
from gymbal.core.step import Step


class Wrapper(Env):
    """An Env around `.env`. It passes on the calls of the contract, and no other attribute."""

    def __init__(self, env: Env) -> None:
        require_env(env, type(self).__name__)
        self.env = env
        self.spec = env.spec

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self.env.reset(seed=seed, where=where, options=options)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self.env.step(actions, where=where)

    def render(self, world: int = 0) -> Array:
        return self.env.render(world)

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> list[Any]:
        return self.env.call(name, args, kwargs, where=where)

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        return self.env.get_attr(name, where=where)

    def set_attr(self, name: str, value: Any, *, where: ArrayLike | None = None) -> None:
        self.env.set_attr(name, value, where=where)

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped


def layers(env: Env) -> Iterator[Env]:
    """`env` and all that it wraps, the outermost first."""
    yield env
    while isinstance(env, Wrapper):
        yield (env := env.env)
