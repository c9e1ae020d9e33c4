import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.sim.vec.batched_episodes import BatchTally
from pyrl.sim.vec.episodes import EpisodeTally


@pytest.mark.parametrize(
    "value", ["reaching", np.zeros((2, 3)), None, {"x": 1}, np.array(["a", "b"])], ids=repr
)
def test_a_watched_info_key_that_is_no_number_is_named(value):
    watched = {"phase": "mean"}
    for tally, reward in ((EpisodeTally(watched), 0.0), (BatchTally(2, "cpu", watched), torch.zeros(2))):
        with pytest.raises(InputError, match=r"info_keys_mode\.phase needs one number"):
            tally.add(reward, {"phase": value})
