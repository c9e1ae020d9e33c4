"""Steps an environment and keeps everything that a demonstration file needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrl.data.formats.writing import Episode
from pyrl.errors import InputError
from pyrl.sim.env import Env, Step
from pyrl.spaces import Array, Obs


class EpisodeRecorder:
    """One episode, from its reset on. The env must not hide terminations: see `demo_setup`."""

    def __init__(
        self,
        env: Env,
        seed: int,
        options: Mapping[str, Any] | None = None,
        start: Array | None = None,
        stored_parts: Mapping[str, int] | None = None,
    ) -> None:
        """`stored_parts` are the names and widths of the parts of `start`, and of states to land in."""
        self._stored_parts = stored_parts or {}
        self._env = env
        self._action = env.spec.action
        self._seed = seed if env.settings.fix_seed is None else env.settings.fix_seed
        self._options = dict(options or {})
        obs = env.reset(seed, exact=True, options=self._options or None)
        self._states = _first_state(env)
        if start is not None:
            start = env.fit_states(start, self._stored_parts)
            obs, self._states = env.set_state(start), [start]
        self._obs = [_copied(obs)]
        self._labels: list[Array] = []
        self._executed: list[Array] = []
        self._steps: list[Step] = []

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def obs(self) -> Obs:
        return self._obs[-1]

    @property
    def last(self) -> Step:
        return self._steps[-1]

    def step(self, action: Array, *, label: Array | None = None, lands_in: Array | None = None) -> Step:
        """`label` is stored in place of `action`. `lands_in` is the state that a recording reached."""
        action = np.asarray(action, self._action.dtype)
        if lands_in is not None:
            lands_in = self._env.fit_states(lands_in, self._stored_parts)
        step = (
            self._env.step(action)
            if lands_in is None
            else self._env.backend.replay_step(self._env, action, lands_in)
        )
        self._obs.append(_copied(step.obs))
        if self._states and not self._env.has_large_state:
            self._states.append(self._env.get_state() if lands_in is None else lands_in)
        self._executed.append(action)
        self._labels.append(action if label is None else np.asarray(label, self._action.dtype))
        self._steps.append(step._replace(obs={}))
        return step

    def episode(self, length: int | None = None) -> Episode:
        """The first `length` steps; by default, all."""
        steps = self._steps[:length]
        count = len(steps)
        labels, executed = np.stack(self._labels[:count]), np.stack(self._executed[:count])
        judged = any("success" in step.info for step in steps)
        return Episode(
            obs={key: np.stack([obs[key] for obs in self._obs[: count + 1]]) for key in self.obs},
            actions=labels,
            rewards=np.array([step.reward for step in steps]),
            dones=np.array([step.terminated for step in steps]),
            success=np.array([bool(step.info.get("success")) for step in steps]) if judged else None,
            states=np.stack(self._states[: count + 1]).astype(np.float32) if self._states else None,
            executed_actions=None if np.array_equal(labels, executed) else executed,
            seed=self._seed,
            reset_options=self._options,
            state_parts=self._env.state_parts(),
        )


def _first_state(env: Env) -> list[Array]:
    try:
        return [env.get_state()]
    except InputError:
        return []


def _copied(obs: Obs) -> Obs:
    """An env may write its next observation into the same arrays."""
    return {key: np.array(values) for key, values in obs.items()}
