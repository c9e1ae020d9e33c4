"""Real gloo processes against one process, on the same data split unevenly."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

from pyrl.agents import ppo
from pyrl.distributed import Group
from pyrl.errors import RunError
from tests.agents import test_chunked
from tests.agents.helpers import (
    CLOUD_SPEC,
    FixedSampler,
    as_rollout,
    assert_same,
    iterate,
    make_agent,
    pick,
    random_transitions,
    weights,
)

# Each rank's share of a minibatch of 12 samples. A rollout is four minibatches.
SHARES = {1: [12], 2: [7, 5], 3: [6, 1, 5]}
MINIBATCHES = 4


def own_columns(group):
    shares = SHARES[group.size]
    start = sum(shares[: group.rank])
    return torch.arange(start, start + shares[group.rank])


def own_samples(group, seed):
    """This rank's part of one minibatch."""
    return FixedSampler(pick(random_transitions(CLOUD_SPEC, 12, seed), own_columns(group)), shuffled=False)


def own_rollout(group, seed):
    """This rank's envs out of 12, each for four steps."""
    columns = own_columns(group)
    indices = (12 * torch.arange(MINIBATCHES)[:, None] + columns).flatten()
    batch = pick(random_transitions(CLOUD_SPEC, 12 * MINIBATCHES, seed), indices)
    rollout = as_rollout(batch, batch.dones | (indices >= 12 * (MINIBATCHES - 1)))
    return dataclasses.replace(rollout, num_envs=len(columns))


def agent_for(kind, group, **options):
    """Each rank seeds its own weights, so only the broadcast makes them equal."""
    return make_agent(kind, CLOUD_SPEC, group, seed=group.rank, batch_size=len(own_columns(group)), **options)


def dapg(group):
    options = dict(obs_norm=True, critic_warmup_epoch=1, num_epoch=4, max_kl=0.01, ignore_dones=False)
    agent = agent_for("PPO", group, detach_actor_feature=False, micro_batch_size=4, **options)
    with mock.patch.object(ppo, "minibatches", lambda count, size, _: torch.arange(count).split(size)):
        logs = [agent.run_update(own_rollout(group, s), own_samples(group, 9)) for s in range(2)]
    # This one is the largest on the rank that logs it.
    return weights(agent), [{k: float(v) for k, v in log.items() if "max_normed" not in k} for log in logs]


def single_steps(kind, group):
    agent = agent_for(kind, group)
    with mock.patch.object(torch, "randn_like", lambda like: torch.full_like(like, 0.3)):
        logs = [agent.run_update(own_samples(group, s), own_samples(group, s)) for s in range(3)]
    return weights(agent), logs


def own_data(kind, group, **options):
    agent = agent_for(kind, group, obs_norm=True, **options)
    for seed in range(4):
        iterate(agent, seed + 10 * group.rank, own_samples(group, 9))
    return weights(agent)


def chunks_of_own_data(kind, group):
    keys = dict(obs_steps=2, batch_size=len(own_columns(group)), actions_relative_to="state")
    agent, table = test_chunked.make(kind, group=group, **keys), test_chunked.random_table(test_chunked.STATE)
    # A stream's statistics are those of all ranks' data.
    table.statistics = group.gather(table.statistics())[0].copy
    test_chunked.train(agent, table, 3)
    return weights(agent)


def collectives_in_an_update(group, steps):
    agent = agent_for("PPO", group, num_epoch=1, num_mini_batch=steps, max_kl=9.0, micro_batch_size=2)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        agent.run_update(own_rollout(group, 0), own_samples(group, 9))
    return all_reduce.call_count


def fault_on_the_last_rank(group, in_gradient):
    agent, demos = agent_for("PPO", group), own_samples(group, 9)
    if group.rank == group.size - 1 and in_gradient:
        agent.policy.actor.head.log_std.register_hook(lambda gradient: gradient * math.inf)
    elif group.rank == group.size - 1:
        demos.batch.actions[0] = math.nan
    with pytest.raises(RunError) as caught:
        agent.run_update(own_rollout(group, 0), demos)
    return str(caught.value), all(bool(value.isfinite().all()) for value in weights(agent).values())


def comparable(group):
    return {"PPO": dapg(group), "BC": single_steps("BC", group), "SAC": single_steps("SAC", group)}


def rank_main(rank, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    group = Group(rank, size)
    results = comparable(group) | {
        "own_data": [own_data("GAIL", group), own_data("PPO", group, clone_cfg=dict(steps=2))],
        "chunks": [chunks_of_own_data(kind, group) for kind in test_chunked.SMALL],
        "collectives": [collectives_in_an_update(group, steps) for steps in (1, 4)],
        "faults": [fault_on_the_last_rank(group, in_gradient) for in_gradient in (False, True)],
    }
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def alone():
    return comparable(Group())


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    start_processes(rank_main, (request.param, str(folder)), nprocs=request.param, start_method="spawn")
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(request.param)]


@pytest.mark.parametrize("kind", ["PPO", "BC", "SAC"])
def test_ranks_reach_the_weights_and_metrics_of_one_process(ranks, alone, kind):
    for results in ranks:
        assert_same(results[kind][0], ranks[0][kind][0])
        assert_same(results[kind][0], alone[kind][0], 1e-5)
        assert_same(results[kind][1], alone[kind][1], 1e-4)


def test_that_comparison_crosses_a_kl_stop(alone):
    first_update = alone["PPO"][1][0]
    assert first_update["ppo/num_actor_epoch"] < 4 and "grad/visual_grad" in first_update


def test_ranks_with_their_own_data_and_noise_stay_equal(ranks):
    for results in ranks[1:]:
        assert_same(results["own_data"], ranks[0]["own_data"])
        assert_same(results["chunks"], ranks[0]["chunks"])


def test_each_minibatch_costs_one_all_reduce(ranks):
    with_one, with_four = ranks[0]["collectives"]
    assert with_four - with_one == 3


def test_a_nan_on_one_rank_stops_all_with_its_source(ranks):
    sources = ["The value dapg/demo_nll_loss", "The gradient of actor.head.log_std"]
    for results in ranks:
        for (message, finite), source in zip(results["faults"], sources, strict=True):
            assert finite and message.startswith(f"{source} is not finite on rank {len(ranks) - 1},")
