from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import torch

from pyrl.networks.running_stats import ObsNormalizer, RunningStats
from tests.networks.helpers import CLOUD, as_tensors, make_spec, random_obs


def test_known_values_over_three_batches():
    stats = RunningStats()
    stats.update(torch.tensor([1.0, 3.0]))
    assert (stats.mean.item(), stats.var.item(), stats.count.item()) == (2, 2, 2)
    stats.update(torch.tensor([5.0]))
    np.testing.assert_allclose([stats.mean.item(), stats.var.item()], [3, (2 * 2 + 9 * 2 / 3) / 3], rtol=1e-6)
    stats.update(torch.zeros(0))
    assert (stats.mean.item(), stats.count.item()) == (3, 3)


def test_golden_return_statistics(golden):
    stats = RunningStats()
    with np.load(golden / "ppo_math.npz") as arrays:
        for call in ("gae/rew_norm1_ignore_dones1/call0", "gae/rew_norm1_ignore_dones1/call1"):
            stats.update(torch.from_numpy(arrays[f"{call}/original_returns"]))
            for ours, name in [(stats.mean, "mean"), (stats.var, "var"), (stats.count, "n")]:
                np.testing.assert_allclose(ours, arrays[f"{call}/rms_{name}"], rtol=1e-5)


def test_a_large_offset_does_not_swamp_the_variance():
    stats = RunningStats()
    stats.update(torch.tensor([1e5 - 1, 1e5, 1e5 + 1]))
    assert stats.var.item() == 1


class ThreadGroup:
    """Sums over threads as Group does over ranks."""

    def __init__(self, size):
        self.barrier, self.parts = Barrier(size, timeout=10), []

    def sum_(self, tensor):
        self.parts.append(tensor.clone())
        self.barrier.wait()
        return tensor.copy_(sum(self.parts))


def test_ranks_with_unequal_shares_get_the_statistics_of_the_pooled_samples():
    torch.manual_seed(0)
    alone, ranks = RunningStats(3), [RunningStats(3) for _ in range(3)]
    for sizes in ([1, 0, 7], [4, 4, 1]):
        values, group = torch.randn(sum(sizes), 3) * 5 + 2, ThreadGroup(3)
        alone.update(values)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(RunningStats.update, ranks, values.split(sizes), [group] * 3))
    for stats in ranks:
        torch.testing.assert_close(stats.state_dict(), alone.state_dict())


def test_only_vectors_are_normalised_and_they_are_clipped():
    spec = make_spec(CLOUD | {"time": ()})
    normalizer, obs = ObsNormalizer(spec), as_tensors(random_obs(spec, 50))
    normalizer.update(obs)
    normalized = normalizer(obs)
    for key in ("state", "time"):
        torch.testing.assert_close(normalized[key], (obs[key] - obs[key].mean(0)) / obs[key].std(0))
    assert all(normalized[key] is obs[key] for key in CLOUD if key != "state")
    assert (normalizer(obs | {"state": obs["state"] + 100})["state"] == 10).all()
