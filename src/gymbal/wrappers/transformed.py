"""`Transformed`: a pipeline around an Env."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from numpy import ndarray

from gymbal.arrays.backend import Array, Tensor, cast, copy, is_jax_device
from gymbal.arrays.coefficients import FLOAT32
from gymbal.arrays.masks import for_agents, has_all
from gymbal.arrays.tracing import JITTED, forget_traces, is_carrying_state, is_jitting
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck, check_nesting
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError
from gymbal.core.status import is_evaluating
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.transforms.base import Transform
from gymbal.transforms.env_spec import bind_to_env
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.route import Route
from gymbal.transforms.rows import RowRunner
from gymbal.transforms.samples import Sample, as_sample, as_tree, fit_to_space
from gymbal.transforms.saving import recipe
from gymbal.transforms.spaces import nearest_zero, root_of


class Transformed(Wrapper):
    """A wrapper that sends observations and rewards forward through `pipeline`, and actions back.

    An invalid row repeats its last output.

    Args:
        env: The batch.
        pipeline: A Pipeline, a transform or a list of them. It is bound to the env's spaces, and kept as
            `.pipeline`. A training env and an evaluation env may share one.
        learn: Whether transforms learn from the valid rows. They never do under `evaluate`.

    >>> import gymbal
    >>> from gymbal import transforms as T
    >>> with Transformed(gymbal.make("Pendulum-v1"), [T.Rescale("action"), T.Stack("observation", 4)]) as env:
    ...     env.spec.action_space, env.reset(seed=0).observation.shape
    (Box(-1.0, 1.0, (1,), float32), (1, 4, 3))
    """

    fixed_attributes = ("_recipe",)
    shared_attributes = ("pipeline",)
    unsaved_attributes: Sequence[str] = (
        *("_plan", "_runner", "_context", "_changes_actions", "_inverse_route", "_raw_obs", "_model_obs"),
        *("_raw_actions", "_action_check", "_has_plain_actions"),
    )

    def __init__(self, env: Env, pipeline: Transform | Sequence[Transform], learn: bool = False) -> None:
        super().__init__(env)
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline)
        inner = env.spec
        self._plan, self.spec = bind_to_env(self.pipeline, inner, bool(learn))
        written = {key for link in self._plan.links for key in link.writes}
        self._runner = RowRunner(self._plan, inner.rows, self._plan.input_spaces.keys() - written)
        self._context = self._runner.context
        self._context.is_training, self._context.is_env = bool(learn), True
        if is_jax_device(inner.device):
            from gymbal.arrays.jax import Jitted

            self._context.portable = Jitted()
        self._changes_actions = "action" in map(root_of, written)
        self.row_state = self._context.state
        self._inverse_route = Route()

        self._raw_obs = Layout("observation", inner.observation_space)
        self._model_obs = Layout("observation", self.spec.observation_space)
        self._raw_actions, self._action_check = Layout("action", inner.action_space), ActionCheck(self.spec)
        # Floats of the right shape need no check here: whatever is wrong with them stays so.
        leaves = self._action_check.layout.leaves + self._raw_actions.leaves
        are_floats = all(leaf.key == "action" and leaf.dtype.kind == "f" for leaf in leaves)
        self._has_plain_actions = are_floats and inner.device is None

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        if not self._changes_actions:
            return actions
        sample, context, route = {"action": actions}, self._context, self._inverse_route
        if self._has_plain_actions and route.fits(sample) and not context.has_changed:
            context.index = context.first = None
            context.learns = False
            context.valid = self._rows_read(where) if 0 in where.tobytes() else context.state.get("acting")
            route.follow(sample, context)
            return sample["action"]
        read, layout = self._rows_read(where), self._action_check.layout
        if self.spec.device is None:
            return self._raw_actions_of(self._action_check, actions, read)
        check_nesting("action", layout.space, actions)
        sample = {
            leaf.key: fit_to_space(leaf.pick(actions), leaf.key, leaf.space, (self.spec.rows,))
            for leaf in layout.leaves
        }
        self._invert(sample, read)
        return as_tree(self._raw_actions, sample)

    def on_step(self, step: Step) -> Step:
        context, runner, valid = self._context, self._runner, step.valid
        if self._raw_obs.is_flat:
            sample = {"observation": step.observation, "reward": step.reward}
        else:
            sample = as_sample(self._raw_obs, step.observation) | {"reward": step.reward}
        context.learns = context.is_training and not is_evaluating()
        if JITTED and context.learns and not is_carrying_state():
            forget_traces(self._plan.stages)
        if not (fits_route := runner.route.fits(sample)):
            self._check_shapes(sample)
        is_on_host = type(valid) is ndarray
        if not is_on_host or 1 in step.crashed.tobytes():
            valid = valid & ~step.crashed  # a crash repeats the step before, so nothing may learn from it
        if is_on_host and fits_route and 0 not in valid.tobytes() and 1 not in step.first.tobytes():
            runner.forward_all(sample)
        else:
            sample = runner.forward(sample, step.first, valid, fits_route)
        layout = self._model_obs
        step.observation = sample["observation"] if layout.is_flat else as_tree(layout, sample)
        step.reward = reward = sample["reward"]
        if reward.dtype is not FLOAT32:
            step.reward = cast(reward, FLOAT32)
        if self._changes_actions:
            context.state["acting"] = step.acting.copy() if is_on_host else copy(step.acting)
        context.has_changed = False
        return step

    def on_reset(self, step: Step, where: Tensor, seeds: Seeds) -> Step:
        if seeds is not None:
            self._context.seed(seeds, self._plan.salt, len(self.spec.agents), where)
        return self.on_step(step)

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._context.has_changed = False
        if seeds is not None:
            self._context.seed(seeds, self._plan.salt, len(self.spec.agents), where)

    @property
    def shared_state(self) -> dict[str, Tree]:
        """What each stage has learned."""
        return {link.scope: link.stage.get_state() for link in self._plan.links if link.stage.learns}

    @shared_state.setter
    def shared_state(self, state: dict[str, Tree]) -> None:
        if JITTED and not is_jitting():
            forget_traces(self._plan.stages)
        for link in self._plan.links:
            if link.stage.learns:
                link.stage.set_state(state[link.scope])

    @cached_property
    def _recipe(self) -> list[str]:
        return [recipe(stage) for stage in self.pipeline.transforms]

    def _check_shapes(self, sample: Sample) -> None:
        for key, x in sample.items():
            if x.shape != (shape := (self.spec.rows, *self._plan.input_spaces[key].shape)):
                raise SimulatorError(f"{key} has shape {tuple(x.shape)}, but the spec says {shape}")

    def _raw_actions_of(self, check: ActionCheck, actions: Tree, read: Array) -> Tree:
        """The inner env's actions for a model's, which may be chunks. Only the rows in `read` count."""
        arrays, is_all = check(actions, read, None), has_all(read)
        sample = {leaf.key: array for leaf, array in zip(check.layout.leaves, arrays, strict=True)}
        if not is_all:  # the others may hold any number, which an inverse might refuse
            for leaf in check.layout.leaves:
                sample[leaf.key][~read] = nearest_zero(leaf.space)
        self._invert(sample, None if is_all else read)
        return as_tree(self._raw_actions, sample)

    def _rows_read(self, where: Tensor) -> Tensor:
        """The mask of the rows whose actions a step of the worlds in `where` reads."""
        rows, acting = for_agents(where, len(self.spec.agents)), self.row_state.get("acting")
        return rows if acting is None else rows & acting

    def _invert(self, sample: Sample, read: Tensor | None) -> None:
        context = self._context
        if context.has_changed:  # the inner env has refused the last actions, so they must leave no trace
            context.undo()
        context.index = context.first = None
        context.valid, context.learns = read, False
        if self._inverse_route.fits(sample):
            self._inverse_route.follow(sample, context)
        else:
            self._inverse_route = Route(sample.copy(), self._plan.inverse(sample, context))
