"""Follows docs/tasks.md as a reader does."""

import h5py
import pytest

from tests.runs import REPOSITORY
from tests.test_tutorial import follow


@pytest.mark.slow
@pytest.mark.maniskill2
def test_the_subclassed_task_is_observed_and_solved_by_the_inherited_expert(tmp_path):
    task, _, demonstrations = (REPOSITORY / "docs/tasks.md").read_text().partition("## Demonstrations")
    assert f"This prints `{follow(task, tmp_path).strip()}`" in task
    follow(demonstrations, tmp_path)
    with h5py.File(tmp_path / "hover.h5") as file:
        assert [episode["success"][-1] for episode in file.values()] == [True, True]
        assert file["traj_0/env_states"][-1, -1] == pytest.approx(0.2)
