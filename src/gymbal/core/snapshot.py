"""`Snapshot`: the saved state of a stack of layers, and its file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gymbal.core.errors import FormatError, SnapshotError
from gymbal.core.step import Step, step_fields
from gymbal.core.world_state import WorldState
from gymbal.state import Encoded, decode, encode
from gymbal.state.damage import DAMAGE, damaged
from gymbal.state.file import read_file, write_file

_FACTS = ("num_envs", "episodes", "versions")


@dataclass(frozen=True, eq=False)
class Layer:
    """The saved state of a simulator's batch, of one wrapper, or of a trainer's adapter."""

    name: str
    by_world: WorldState = field(default_factory=dict)
    shared: Encoded = None
    declared: Encoded = None
    """The `row_state` and `world_state` of a wrapper or of a plain Env."""
    settings: dict[str, str] = field(default_factory=dict)
    """What must be equal in the layer that it is restored into, such as the spaces."""

    def require_settings(self, live: Mapping[str, str], but: str = "") -> None:
        """Raise a SnapshotError if a `live` setting other than `but` differs from the saved one."""
        for name, value in live.items():
            if name != but and (saved := self.settings.get(name, value)) != value:
                raise SnapshotError(f"{self.name}: {name} is {saved} in the snapshot, but {value} here")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot:
    """The state of an Env and all of its wrappers, from `Env.snapshot`. It can be restored many times.

    >>> import gymbal
    >>> from gymbal.testing import Nim
    >>> with gymbal.Monitor(Nim(2)) as env:
    ...     step = env.reset(seed=0)
    ...     saved = env.snapshot()
    >>> saved
    Snapshot(Monitor(Nim), 2 worlds)
    """

    layers: tuple[Layer, ...]
    """The saved state of the simulator and of each wrapper, the innermost first."""
    num_envs: int
    """The number of saved worlds."""
    episodes: bool
    """Whether it holds the open episodes, and not only what outlives them."""
    latest: Step | Encoded
    """The latest Step, or None if it went to a wrapper. One from a file is decoded at its first use, since
    its info may have classes that only the simulator imports."""
    versions: dict[str, str]
    """The versions of the simulator's packages."""

    @cached_property
    def step(self) -> Step | None:
        """The Step that `restore` gives again. It is None without episodes, or if it went to a wrapper."""
        if not isinstance(self.latest, dict):
            return self.latest
        try:
            return Step(**decode(self.latest, "the latest Step"))
        except DAMAGE as error:
            raise damaged("the latest Step", error) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. After a kill or a power cut, `path` is the old file or the new one."""
        write_file(path, self.to_tree())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """Read what `save` wrote. Nothing is unpickled or imported.

        Raises:
            FormatError: The file is missing, damaged, no snapshot, or of a newer format.
        """
        tree = read_file(path)
        try:
            saved = cls.from_tree(tree)
            _check_outline(saved)
        except DAMAGE as error:
            raise FormatError(f"{os.fspath(path)} is not a whole snapshot: {error}") from error
        return saved

    def to_tree(self) -> Encoded:
        """The snapshot as JSON values and arrays, which another snapshot may hold."""
        step = encode(step_fields(self.latest), "step") if isinstance(self.latest, Step) else self.latest
        layers = [vars(each) | {"by_world": _pack_repeats(each.by_world)} for each in self.layers]
        return {name: getattr(self, name) for name in _FACTS} | {"layers": layers, "step": step}

    @classmethod
    def from_tree(cls, tree: Encoded) -> Snapshot:
        """The snapshot that `to_tree` has described."""
        layers = tuple(
            Layer(**each | {"by_world": _unpack_repeats(each["by_world"])}) for each in tree["layers"]
        )
        return cls(layers=layers, latest=tree["step"], **{name: tree[name] for name in _FACTS})

    def with_layer(self, layer: Layer) -> Snapshot:
        """This snapshot with one more layer around it."""
        return replace(self, layers=(*self.layers, layer))

    def pop_layer(self, name: str) -> tuple[Snapshot, Layer]:
        """The snapshot without its outermost layer, and that layer, which must be called `name`."""
        *inner, outermost = self.layers
        if outermost.name != name:
            raise SnapshotError(f"the snapshot is of {self.stack}, and not of {name} around it")
        return replace(self, layers=tuple(inner)), outermost

    @property
    def stack(self) -> str:
        """The names of the layers, as in `Monitor(Nim)`."""
        return name_stack([layer.name for layer in self.layers])

    def __repr__(self) -> str:
        worlds = "1 world" if self.num_envs == 1 else f"{self.num_envs} worlds"
        return f"Snapshot({self.stack}, {worlds}{'' if self.episodes else ', episodes=False'})"


def _check_outline(saved: Snapshot) -> None:
    """Check the parts of a file that mean the same for every env. A restore checks the rest."""
    if type(saved.num_envs) is not int or saved.num_envs < 1 or type(saved.episodes) is not bool:
        raise ValueError("`num_envs` must be a count, and `episodes` a bool")
    if not saved.layers or not isinstance(saved.latest, dict | None):
        raise ValueError("it has no layer, or its `step` is no graph")
    texts = [*saved.versions.values()]
    for layer in saved.layers:
        texts += [layer.name, *layer.settings.values()]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its names, settings and versions must be text")


def _pack_repeats(state: WorldState) -> Encoded:
    """`state`, with each dict once that several worlds share. A file would have it for each of them."""
    packed = dict(state)
    for key, entries in state.items():
        if isinstance(entries, list) and any(isinstance(entry, dict) for entry in entries):
            distinct = {id(entry): entry for entry in entries}
            if len(distinct) < len(entries):
                places = {name: place for place, name in enumerate(distinct)}
                packed[key] = {"entries": [*distinct.values()], "places": [places[id(x)] for x in entries]}
    return packed


def _unpack_repeats(packed: Encoded) -> WorldState:
    return {
        key: [value["entries"][place] for place in value["places"]] if isinstance(value, dict) else value
        for key, value in packed.items()
    }


def name_stack(names: Sequence[str]) -> str:
    """The names of layers, given innermost first, as in `Monitor(Nim)`."""
    return "(".join(reversed(names)) + ")" * (len(names) - 1)
