"""An Env for Tianshou."""

from __future__ import annotations

from typing import Any

from gymbal.batch.layout import Layout
from gymbal.batch.specs import require_every_row
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.text import require_no_text
from gymbal.trainers._common.dense_rows import Dead, check_dead
from gymbal.trainers._common.refusals import require_one_world


def to_tianshou(env: Env, *, single: bool = False, dead: Dead = "refuse") -> Any:
    """A vector env for Tianshou's Collector.

    Each row is one of Tianshou's envs. A turn-based game is one env, as Tianshou's PettingZooEnv shows it:
    `{agent_id, obs, mask}` of the player to move, and what that move paid each of the `agents`.

    An episode's last info has its raw return and its length, as `episode["r"]` and `episode["l"]`. A
    Collector reports those with `collect_stats_class=envs.RawStats`.

    Args:
        env: The batch.
        single: Give one env, and not a vector env. It takes a batch of one world.
        dead: With "pad", the row of an agent who has left shows zeros until its world ends. By default that
            is refused.
    """
    require_env(env, "to_tianshou")
    spec = env.spec
    require_every_row(spec, "to_tianshou")
    require_no_text(spec.observation_space, "to_tianshou")
    check_dead(dead)
    if tuples := Layout("observation", spec.observation_space).tuples:
        raise UsageError(
            f"{tuples[0][0]} is a Tuple, which Tianshou cannot store: join it with T.Flatten and T.Concat"
        )
    if single:
        require_one_world(spec, "to_tianshou(single=True)")
        if spec.rows > 1 and not spec.turn_based:
            raise UsageError(
                "one of Tianshou's envs cannot hold agents who act at once: leave out single=True to get an "
                "env for each agent, or make the game from its turn-based (AEC) form"
            )
    import_extra("tianshou", "tianshou")
    from gymbal.trainers.tianshou.envs import TianshouEnv, TianshouVectorEnv
    from gymbal.trainers.tianshou.views import Rows, Turns

    view = Turns(env) if spec.turn_based else Rows(env, dead)
    return TianshouEnv(view) if single else TianshouVectorEnv(view)
