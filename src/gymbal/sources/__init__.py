"""The kit with which a kind of simulator is added. gymbal's own kinds, in this folder, are written with it.

A `Kind` names the simulator's classes, the prefix of its ids, and a module with two functions:

    def adapt(simulator, options): ...   # returns a World, a Game or an Env
    def find(name, kwargs): ...          # returns a function that makes a simulator, or a BatchedFactory

`World` is for one world of one agent, and `Game` for one world of several. A simulator of many worlds
becomes an `Env`, or a `BatchEnv`, which gets checked calls. An outside package registers its `Kind` as an
entry point of the group `gymbal.kinds`.
"""

from gymbal.batch.base import BatchEnv
from gymbal.core.arguments import check_where, world_seeds
from gymbal.sources._common.adapter import World
from gymbal.sources._common.game import Game
from gymbal.sources._common.options import BatchedFactory, Kind, Options

__all__ = ["BatchEnv", "BatchedFactory", "Game", "Kind", "Options", "World", "check_where", "world_seeds"]
