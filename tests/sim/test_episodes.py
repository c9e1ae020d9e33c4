import pickle

import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.sim.vec.episodes import NO_START, EpisodeStats
from pyrl.sim.vec.stepper import RunningEpisode
from pyrl.sim.vec.torch_env import RunningEpisodes


@pytest.mark.parametrize(
    "value", ["reaching", np.zeros((2, 3)), None, {"x": 1}, np.array(["a", "b"])], ids=repr
)
def test_an_info_key_that_is_no_number_is_named(value):
    keys = {"phase": "mean"}
    for running, reward in ((RunningEpisode(keys), 0.0), (RunningEpisodes(2, "cpu", keys), torch.zeros(2))):
        with pytest.raises(InputError, match=r"info_keys_mode\.phase needs one number"):
            running.add(reward, {"phase": value})


def test_statistics_add_up_across_ranks_and_log_only_ordinary_episodes():
    keys = ["success", "absent"]
    first = EpisodeStats([[3, 1.5, 1, *NO_START, 1, np.nan], [2, 9, 9, 4, 7, 1, np.nan]], keys)
    second = pickle.loads(pickle.dumps(EpisodeStats([[5, -1, 0, *NO_START, np.nan, np.nan]], keys)))
    both = sum([first, EpisodeStats(), second], EpisodeStats())
    assert len(both) == 3 and both.starts.tolist() == [[-1, -1], [4, 7], [-1, -1]]
    columns = {name: values.tolist() for name, values in both.columns().items()}
    assert columns == {"rewards": [1.5, -1], "max_single_R": [1, 0], "lens": [3, 5], "success": [1]}
    assert EpisodeStats().columns() == {}
