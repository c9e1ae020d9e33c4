import numpy as np

from pyrl.data.memory import Recording
from pyrl.demos.record import record_episode
from pyrl.registry import EXPERTS
from pyrl.sim.experts.base import Expert
from pyrl.sim.make import make_env


class Idle(Expert):
    def act(self, obs):
        return np.zeros(1)


def test_a_push_lasts_four_steps_and_never_reaches_the_labels(monkeypatch):
    monkeypatch.setitem(EXPERTS.module_dict, "Pendulum-v1", Idle)
    env = make_env({"env_name": "Pendulum-v1"})
    episode = record_episode(env, Recording(1, noise=0, push=0.2, push_steps=160))
    pushes = episode.executed_actions[:160].reshape(40, 4)
    assert (pushes == pushes[:, :1]).all() and len(set(pushes[:, 0])) == 40
    # Half of Pendulum's range is 2, so deviations run from 0.02 to 0.4.
    assert abs(pushes).min() < 0.02 and 0.2 < abs(pushes).max() < 1.6
    assert not episode.executed_actions[160:].any() and not episode.actions.any()
