"""ManiSkill: one simulator for each world on a CPU, or one for all on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from gymbal.core.arguments import Seed, check_where, world_seeds
from gymbal.core.device import to_device, to_numpy
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError, import_extra, unknown
from gymbal.core.info import snapshot
from gymbal.core.nest import Layout, map_nest
from gymbal.core.records import Array, Info, Nest, Spec, Step
from gymbal.core.results import picture
from gymbal.ops.arrays import by_row, cast
from gymbal.sources.gymnasium import GymnasiumWorld
from gymbal.sources.options import Maker, OfAnySize, Options


def find(name: str, kwargs: Mapping[str, Any]) -> Maker | OfAnySize:
    if "num_envs" in kwargs:
        raise UsageError("give num_envs to make, not in env_kwargs")
    has_gpu = import_extra("torch", "maniskill").cuda.is_available()
    backend = str(kwargs.get("sim_backend", "auto"))
    make = partial(_make, name, kwargs)
    return partial(make, 1) if "cpu" in backend or (backend == "auto" and not has_gpu) else OfAnySize(make)


def adapt(simulator: Any, options: Options) -> GymnasiumWorld | Env:
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper

    if any(isinstance(layer, CPUGymWrapper) for layer in _layers(simulator)):  # it is plain Gymnasium by now
        options.require_only("legal_key")
        return GymnasiumWorld(simulator)
    options.require_only()
    # ManiSkillVectorEnv only adds autoreset and metrics, which gymbal has itself.
    is_vector = isinstance(simulator, gymnasium.vector.VectorEnv)
    env, runs_on = (simulator._env, simulator.ignore_terminations) if is_vector else (simulator, False)
    is_single = env.unwrapped.num_envs == 1 and env.unwrapped.device.type == "cpu"
    return (_World if is_single else _Batch)(env, runs_on)


def _make(name: str, kwargs: Mapping[str, Any], num_envs: int) -> Any:
    import_extra("mani_skill.envs", "maniskill", "mani-skill")
    from mani_skill.utils.registration import REGISTERED_ENVS
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    if name not in REGISTERED_ENVS:
        raise unknown("id", f"maniskill:{name}", [f"maniskill:{known}" for known in REGISTERED_ENVS])
    arguments = {"render_mode": "rgb_array", **snapshot(dict(kwargs))}
    runs_on = arguments.pop("ignore_terminations", False)
    try:
        env = gymnasium.make(name, num_envs=num_envs, **arguments)
    except (TypeError, NotImplementedError) as error:
        raise UsageError(f"cannot make {name}: {error}") from error
    return ManiSkillVectorEnv(env, ignore_terminations=True) if runs_on else env


def _describe(env: Any, **facts: Any) -> Spec:
    """Its own `spec` has no limit, and with one world only its observation space has a batch axis."""
    limits = [vars(layer).get("_max_episode_steps") for layer in _layers(env)]
    return Spec(
        num_envs=env.unwrapped.num_envs,
        observation_space=env.get_wrapper_attr("single_observation_space"),
        action_space=env.get_wrapper_attr("single_action_space"),
        max_episode_steps=min((limit for limit in limits if limit is not None), default=None),
        render_fps=getattr(env.unwrapped, "control_freq", None),
        **facts,
    )


def _frames(env: Any) -> Array:
    base = env.unwrapped
    if base.render_mode == "human":
        raise UsageError("cannot render a simulator whose render_mode is 'human': use call('render')")
    if hasattr(base, "backend") and base.backend.render_device is None:
        raise UsageError("cannot render a simulator whose render_backend is 'none'")
    return np.asarray(to_numpy(base.render_rgb_array() if base.render_mode is None else env.render()))


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = vars(env).get("env", vars(env).get("_env"))


class _World(GymnasiumWorld):
    """In NumPy, so that it can be one of many and in a worker. `make` turns the batch into tensors again."""

    def __init__(self, env: Any, runs_on: bool) -> None:
        super().__init__(env)
        self.spec, self.step = _describe(env, device="cpu"), self._step
        self._runs_on, self._is_seeded = runs_on, False
        # Without this, only a seeded reset is repeatable, and the others draw from torch's global generator.
        env.unwrapped._enhanced_determinism = True

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if seed is None and not self._is_seeded:  # every simulator starts from the same seed
            seed = int(np.random.default_rng().integers(2**31))
        self._is_seeded = True
        observation, info = self.env.reset(seed=seed, options=options)
        return map_nest(_only_row, observation), _plain(info)

    def render(self) -> Any:
        return _frames(self.env)[0]

    def _step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        ends = bool(terminated) and not self._runs_on, bool(truncated)
        return map_nest(_only_row, observation), float(reward), *ends, _plain(info)


def _only_row(x: Any) -> Any:
    return x.detach().numpy()[0] if hasattr(x, "detach") and x.ndim else to_numpy(x)


def _plain(info: Info) -> Info:
    """Python's own numbers are the quickest to batch."""
    return {
        k: x.item() if getattr(x, "shape", 0) == (1,) else map_nest(_only_row, x) for k, x in info.items()
    }


class _Batch(Env):
    """All its worlds move at every step. So one that is finished, or left out, idles unseen."""

    def __init__(self, env: Any, runs_on: bool) -> None:
        self._torch = torch = import_extra("torch", "maniskill")
        self.env, self._runs_on = env, runs_on
        device = torch.empty(0, device=env.unwrapped.device).device
        self.spec = _describe(env, device=device, can_pause=False, can_reseed=False)
        self._layout = Layout("observation", self.spec.observation_space)
        self._latest = [to_device(leaf, device) for leaf in self._layout.zeros(self.spec.rows)]
        self._live = torch.zeros(self.spec.rows, dtype=torch.bool, device=device)
        self._generator, self._is_seeded = np.random.default_rng(), False

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        torch, device = self._torch, self.spec.device
        chosen, given = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs) or []
        seeds: Any = (
            given if any(each is not None and on for each, on in zip(given, chosen, strict=False)) else None
        )
        if seeds and (None in seeds or not chosen.all()):
            raise UsageError("ManiSkill seeds all of its worlds at once: give each a seed, in a reset of all")
        if seeds:
            self._generator = np.random.default_rng(seeds)
        elif chosen.all() and not self._is_seeded:  # every simulator starts from the same seeds
            seeds = self._generator.integers(2**31, size=len(chosen)).tolist()
        self._is_seeded |= bool(seeds)
        first, none = to_device(chosen, device), torch.zeros_like(self._live)
        observation, info = self._layout.build(self._latest), {}
        if chosen.any():
            partly = {} if chosen.all() else {"env_idx": to_device(np.flatnonzero(chosen), device)}
            # An unseeded reset draws from torch's global generators. For its time, they are this batch's own.
            with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
                torch.manual_seed(int(self._generator.integers(2**63)))
                observation, info = self.env.reset(seed=seeds, options={**snapshot(options or {}), **partly})
        self._live = self._live | first
        return self._report(first, observation, info, none.float(), first.clone(), none, none.clone())

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        torch, valid = self._torch, self._live
        if where is not None:
            valid = valid & to_device(check_where(where, self.spec.num_envs), self.spec.device)
        taken = map_nest(lambda x: torch.where(by_row(valid, x), x, torch.zeros_like(x)), actions)
        observation, reward, terminated, truncated, info = self.env.step(taken)
        terminated, truncated = valid & terminated & (not self._runs_on), valid & truncated
        self._live = valid & ~(terminated | truncated)
        paid = torch.where(valid, reward, 0).float()
        return self._report(valid, observation, info, paid, torch.zeros_like(valid), terminated, truncated)

    def render(self, world: int = 0) -> Array:
        frames = _frames(self.env)
        return picture(frames[min(world, len(frames) - 1)], world)  # one scene may show all worlds

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        if not self.env.has_wrapper_attr(name):
            raise UsageError(f"the simulator has no attribute {name!r}")
        return [self.env.get_wrapper_attr(name)] if check_where(where, self.spec.num_envs).any() else []

    def set_attr(self, name: str, value: Any, *, where: ArrayLike | None = None) -> None:
        if not check_where(where, self.spec.num_envs).all():
            raise UsageError(f"ManiSkill's worlds share {name!r}: set it for all of them")
        GymnasiumWorld.set_attr(self, name, value)  # type: ignore[arg-type]

    def close(self) -> None:
        self.env.close()

    def _report(self, valid: Any, observation: Nest, info: Info, reward: Any, *flags: Any) -> Step:
        leaves = zip(self._layout.leaves, self._layout.flatten(observation), self._latest, strict=True)
        self._latest = [self._choose(leaf, valid, new, old) for leaf, new, old in leaves]
        first, terminated, truncated = flags
        return Step(
            observation=self._layout.build([x.clone() for x in self._latest]),
            reward=reward,
            valid=valid.clone(),
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=self._live.clone(),
            world_done=~self._live,
            info=self._columns(info, valid),
        )

    def _choose(self, leaf: Any, valid: Any, new: Any, old: Any) -> Any:
        if new.shape != old.shape:
            raise SimulatorError(f"{leaf.key} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
        return self._torch.where(by_row(valid, new), cast(new, leaf.dtype), old)

    def _columns(self, info: Info, valid: Any) -> Info:
        """Copies, since some are the simulator's live tensors. What is not for each world is left out."""
        columns: Info = {}
        for name, x in info.items():
            if isinstance(x, Mapping):
                columns[name] = self._columns(dict(x), valid)
            elif self._torch.is_tensor(x) and x.shape[:1] == valid.shape:
                columns[name] = self._torch.where(by_row(valid, x), x, self._torch.zeros_like(x))
            else:
                continue
            columns[f"_{name}"] = valid.clone()
        return columns
