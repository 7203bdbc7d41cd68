"""What the Envs that loop over one-world simulators share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.faults import Fault, fault_info
from gymbal.batch.layout import Leaf, parts_at
from gymbal.batch.results import picture, require_no_extra_parts, stack
from gymbal.batch.specs import join_specs
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import Step


class Adapter(Protocol):
    """It stands for the simulator `env`, of one world."""

    spec: Spec
    env: Any

    def render(self) -> Any: ...
    def has_attr(self, name: str) -> bool: ...
    def get_attr(self, name: str) -> Any: ...
    def set_attr(self, name: str, value: Any) -> None: ...
    def close(self) -> None: ...


class SerialBase(BatchEnv):
    """With `remake`, which gives a world a new adapter, it `tolerates_faults`."""

    def __init__(self, spec: Spec, adapters: list[Any], remake: Callable[[int], Any] | None) -> None:
        super().__init__(spec)
        self._adapters: list[Adapter] = adapters
        self._remake, self.tolerates_faults = remake, remake is not None

    def rebuild(self, where: Array) -> Array:
        self._for_each(np.flatnonzero(where).tolist(), "making the simulator", self._renew)
        return where

    def _renew(self, world: int) -> None:
        assert self._remake is not None
        old = self._adapters[world]
        with suppress(Exception):
            old.close()
        self._adapters[world] = new = self._remake(world)
        join_specs([old.spec, new.spec])

    @abstractmethod
    def _retire(self, world: int) -> None:
        """It has failed, and is done until it is reset."""

    def _move_each(
        self,
        worlds: list[int],
        doing: str,
        do: Callable[[int], Any],
        read: Callable[[list[int], list[Any]], Step],
    ) -> Step:
        """`do` each world, and `read` their results. If it forgives, `read` may run again on fewer."""
        if not self.tolerates_faults:
            return read(worlds, self._for_each(worlds, doing, do))
        results, faults = dict[int, Any](), list[Fault]()

        def lose(error: SimulatorError) -> None:
            results.pop(error.world, None)
            faults.append((error, np.array([error.world])))
            self._retire(error.world)

        for world in worlds:
            self.running[0] = world
            try:
                results[world] = do(world)
            except Exception as error:
                lose(as_simulator_error(error, world, doing))
        self.running[0] = -1
        while True:
            try:
                step = read(list(results), list(results.values()))
                break
            except SimulatorError as error:
                if error.world not in results:
                    raise
                lose(error)
        if faults:
            step.info |= fault_info(faults, self.spec.num_envs, len(self.spec.agents))
        return step

    def _for_each(self, worlds: list[int], doing: str, do: Callable[[int], Any]) -> list[Any]:
        running = self.running
        try:
            return [do(running[0]) for running[0] in worlds]
        except Exception as error:
            raise as_simulator_error(error, running[0], doing) from error
        finally:
            running[0] = -1

    def _each_action(self, actions: list[Array]) -> Any:
        layout = self.check_actions.layout
        return actions[0] if layout.is_flat else [layout.build(row) for row in zip(*actions, strict=True)]

    def _stack(self, seen: Sequence[Any], worlds: Sequence[int]) -> list[Array]:
        layout = self.observations
        if layout.is_flat:
            return [stack(layout.leaves[0], seen, worlds)]
        leaves = [stack(leaf, pick(leaf, seen, worlds), worlds) for leaf in layout.leaves]
        if layout.tuples:
            require_no_extra_parts(layout, seen, worlds)
        return leaves

    def _render(self, world: int) -> Array:
        try:
            frame = self._adapters[world].render()
        except UsageError:
            raise
        except Exception as error:
            raise as_simulator_error(error, world, "render") from error
        return picture(frame, world)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, *rest = args
        worlds = np.flatnonzero(where).tolist()
        doing = f"{method}({name!r})"
        if method == "set_attr":
            return self._for_each(
                worlds, doing, lambda world: self._adapters[world].set_attr(*copy_containers(args[:2]))
            )
        if not all(self._for_each(worlds, doing, lambda world: self._adapters[world].has_attr(name))):
            raise UsageError(f"the simulator has no attribute {name!r}")
        values = self._for_each(worlds, doing, lambda world: self._adapters[world].get_attr(name))
        if method == "get_attr":
            return list(map(copy_containers, values))
        if not all(map(callable, values)):
            raise UsageError(f"the simulator's {name!r} is not a method: read it with get_attr")
        methods = dict(zip(worlds, values, strict=True))
        return self._for_each(
            worlds,
            doing,
            lambda world: copy_containers(
                methods[world](*copy_containers(rest[0]), **copy_containers(rest[1]))
            ),
        )

    def _close(self) -> None:
        close_all(enumerate(world.close for world in self._adapters))


def pick(leaf: Leaf, nests: Sequence[Any], worlds: Sequence[int]) -> Sequence[Any]:
    try:
        return parts_at(leaf.path, nests)
    except (LookupError, TypeError):
        pass  # look again, world by world, for the one at fault
    values: list[Any] = []
    try:
        values.extend(map(leaf.pick, nests))
    except LookupError as error:
        raise SimulatorError(str(error), worlds[len(values)]) from None
    return values
