"""The loss on the episodes that an offline run does not learn from."""

import torch

from pyrl.agents.base import Algorithm
from pyrl.agents.common.batches import spans
from pyrl.data.demo_stream import DemoStream

METRIC = "held_out/loss"
# Where train_cfg.n_eval does not say when.
TIMES_A_RUN = 20
_MOST_SAMPLES = 8192


@torch.no_grad()
def held_out_loss(algorithm: Algorithm, stream: DemoStream, batch_size: int) -> float:
    """On the same samples, and with the same noise, each time. All ranks call it, and get the same number."""
    stream.rewind()
    count, total = min(len(stream), _MOST_SAMPLES), torch.zeros((), device=algorithm.device)
    devices = [algorithm.device] if algorithm.device.type == "cuda" else []
    with torch.random.fork_rng(devices), algorithm.autocast():
        torch.manual_seed(0)
        for part in spans(count, algorithm.cfg.micro_batch_size or batch_size):
            size = part.stop - part.start
            total += algorithm.held_out_loss(stream.sample(size)) * size
    return algorithm.group.gather(total.item() / count)[0]
