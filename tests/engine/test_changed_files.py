"""A run learns only from the very files that were checked."""

from pathlib import Path

import pytest

import pyrl
from pyrl.launch.work_dir import WorkDir
from tests.launch.test_ranks import algorithm
from tests.runs import rows, toy_config
from tests.toys import write_reach_demos


@pytest.mark.parametrize(("agent", "section"), [("BC", "agent_cfg.demo_replay_cfg"), ("SAC", "replay_cfg")])
def test_a_file_that_is_replaced_between_its_check_and_training_is_not_used(
    tmp_path, monkeypatch, agent, section
):
    kept, checked, other = (write_reach_demos(tmp_path / f"{n}.h5", episodes=n) for n in (1, 2, 3))
    open_folder = WorkDir.open

    def after_replacing(*arguments):
        Path(other).replace(checked)
        return open_folder(*arguments)

    monkeypatch.setattr(WorkDir, "open", after_replacing)
    changes = {f"{section}.type": "ReplayMemory", f"{section}.buffer_filenames": str(checked)}
    with pytest.raises(pyrl.InputError, match="2.h5 changed after pyrl had checked it"):
        pyrl.run(toy_config(algorithm(agent, kept)), work_dir=tmp_path / "run", cfg_options=changes)
    assert rows(tmp_path / "run") == []
