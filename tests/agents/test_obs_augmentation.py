import pytest
import torch

from pyrl.agents.common.obs_augmentation import ObsAugmentation
from pyrl.spaces import EnvSpec, describe_obs
from tests.agents.helpers import CLOUD_SPEC, FixedSampler, iterate, make_agent, random_transitions
from tests.agents.test_chunked import OBSERVATIONS, make, random_table

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def augmented(one, device="cpu", **keys):
    """Of 200 samples, each with a history of two equal observations."""
    torch.manual_seed(0)
    spec = EnvSpec(describe_obs({key: value.numpy() for key, value in one.items()}))
    obs = {key: value.expand(200, 2, *value.shape).contiguous().to(device) for key, value in one.items()}
    return {key: value.cpu() for key, value in ObsAugmentation(**keys)(obs, spec).items()}


@pytest.mark.parametrize("device", DEVICES)
def test_colours_depths_and_the_history_are_shifted_alike_by_up_to_so_many_pixels(device):
    depth = torch.zeros(1, 9, 9)
    depth[0, 4, 4] = 1
    rgb = (255 * depth).expand(3, 9, 9).to(torch.uint8)
    obs = augmented(
        {"rgb": rgb, "depth": depth, "top": rgb.permute(1, 2, 0), "state": torch.ones(3)}, device, shift=2
    )
    assert torch.equal(obs["rgb"][:, :, :1] / 255, obs["depth"]) and (obs["state"] == 1).all()
    assert torch.equal(obs["rgb"][:, 0], obs["rgb"][:, 1])
    for images in (obs["depth"][:, 0, 0], obs["top"][:, 0, ..., 0]):
        places = {tuple(place) for place in images.nonzero()[:, 1:].tolist()}
        assert places == {(row, column) for row in range(2, 7) for column in range(2, 7)}


@pytest.mark.parametrize("device", DEVICES)
def test_a_cloud_is_jittered_thinned_and_tinted(device):
    xyz = torch.arange(50.0)[:, None].expand(50, 3)
    cloud = {"xyz": xyz, "rgb": torch.tensor([150, 50, 50], dtype=torch.uint8).expand(50, 3)}
    assert (augmented(cloud, device, jitter=0.01)["xyz"] - xyz).std().item() == pytest.approx(0.01, rel=0.05)
    kept = augmented(cloud, device, dropout=0.3)["xyz"]
    assert (kept != xyz).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert (kept == kept.round()).all() and kept.mean().item() == pytest.approx(xyz.mean().item(), abs=0.6)
    rgb = augmented(cloud, device, colour=0.2, grey=0.25)["rgb"]
    assert (rgb == rgb[:, :1, :1]).all() and len(rgb[:, 0, 0].unique(dim=0)) > 150
    assert 0.15 < (rgb[:, 0, 0, 0] < 1.5 * rgb[:, 0, 0, 1]).float().mean() < 0.35


def test_an_algorithm_learns_from_the_disturbed_batch():
    agent = make("ChunkedBC", OBSERVATIONS["cloud"], obs_steps=2, batch_size=4, obs_aug=dict(dropout=1.0))
    loss, seen = agent.loss, []
    agent.loss = lambda batch: seen.append(batch.obs["xyz"]) or loss(batch)
    agent.run_update(None, random_table(OBSERVATIONS["cloud"]))
    assert (seen[0] == seen[0][:, :, :1]).all()


def test_gails_discriminator_sees_both_sides_disturbed():
    agent, seen = make_agent("GAIL", CLOUD_SPEC, obs_aug=dict(dropout=1.0)), []
    agent.discriminator.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["xyz"]))
    iterate(agent, 0, FixedSampler(random_transitions(CLOUD_SPEC, 8)))
    assert len(seen) > 2 and all((xyz == xyz[:, :1]).all() for xyz in seen)
