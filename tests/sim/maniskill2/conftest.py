import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("mani_skill2") else ["test_*.py"]


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The keys of env_cfg that choose the textured task."""
    from tests.sim.maniskill2.textured_task import write_assets

    folder = tmp_path_factory.mktemp("assets")
    write_assets(folder)
    return dict(env_name="TexturedShelf-v0", assets=str(folder))


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """For each kind of asset that needs a download, the keys of env_cfg that choose a stand-in."""
    from tests.sim.maniskill2.stand_ins import write_stand_ins

    return write_stand_ins(tmp_path_factory.mktemp("stand_ins"))
