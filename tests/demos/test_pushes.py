import numpy as np
import pytest

from pyrl.cli.main import main
from pyrl.data.buffer_config import Recording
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
    episode = record_episode(env, Recording(num=1, noise=0, push=0.2, push_steps=160))
    pushes = episode.executed_actions[:160].reshape(40, 4)
    assert (pushes == pushes[:, :1]).all() and len(set(pushes[:, 0])) == 40
    # Half of Pendulum's range is 2, so deviations run from 0.02 to 0.4.
    assert abs(pushes).min() < 0.02 and 0.2 < abs(pushes).max() < 1.6
    assert not episode.executed_actions[160:].any() and not episode.actions.any()


@pytest.mark.maniskill2
@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--ready"], False)])
def test_a_raw_recording_warns_that_pushes_become_its_labels(flags, warns, tmp_path, capfd):
    command = ["demos", "record", str(tmp_path / "out.h5"), "--config", "ppo_dapg_state", "--num", "1"]
    assert main([*command, "--num-procs", "1", "--push", "0.1", *flags]) == 0
    assert ("learns the disturbances" in capfd.readouterr().err) == warns
