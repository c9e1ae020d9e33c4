"""A simulator of your own as a back end: a puck on ice that is to be parked at the origin."""

import numpy as np

import pyrl
from pyrl.registry import BACKENDS
from pyrl.spaces import EnvSpec, describe_obs


class PuckEnv(pyrl.Env):
    """The simulator's state is the puck's position and velocity. pyrl applies the time limit."""

    def __init__(self, settings, friction=0.3):
        super().__init__(settings, task_horizon=30)
        self.friction = friction
        self.state = np.zeros(4, np.float32)

    def _describe(self):
        return EnvSpec(
            obs=describe_obs(self._observe()),
            action_low=(-1.0, -1.0),
            action_high=(1.0, 1.0),
            horizon=self.horizon,
            identity={"env_name": self.settings.env_name},
        )

    def _reset(self, seed, exact, options):
        return self.set_state([*np.random.default_rng(seed).uniform(-1, 1, 2), 0, 0])

    def _step(self, action, observe):
        position, velocity = self.state[:2], self.state[2:]
        velocity += 0.1 * np.clip(action, -1, 1) - self.friction * velocity
        position += velocity
        distance = float(np.linalg.norm(position))
        parked = bool(distance < 0.1 and np.linalg.norm(velocity) < 0.1)
        return pyrl.Step(self._observe(), -distance, parked, False, {"success": parked})

    # These two are optional. They let demonstrations be replayed by state, and the curriculum start in them.
    def get_state(self):
        return self.state.copy()

    def set_state(self, state):
        self.state = np.array(state, np.float32)
        return self._observe()

    def _observe(self):
        return {"state": self.state.copy()}


@BACKENDS.register_module()
class PuckBackend(pyrl.Backend):
    def owns(self, env_name):
        return env_name == "Puck"

    def make_env(self, settings):
        # The keys of env_cfg that are not pyrl's own.
        return PuckEnv(settings, **settings.simulator_options)
