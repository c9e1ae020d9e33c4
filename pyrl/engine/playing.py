"""Plays evaluation episodes on a rank's simulators, each the same whichever process plays it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pyrl.cuda_graphs import Graphed
from pyrl.errors import RunError
from pyrl.policies.actor import Policy
from pyrl.sim.vec.eval_worker import EpisodeResult, VideoConfig
from pyrl.sim.vec.worker import Worker, WorkerFailure, wait_for_any
from pyrl.spaces import Array, Obs
from pyrl.utils.seeds import derive_seed


@dataclass(frozen=True)
class Assignment:
    episode: int
    seed: int
    video_config: VideoConfig | None
    keep_trajectory: bool


class Actor:
    """Acts on batches of one: a network's output moves with the batch size, and physics magnifies that."""

    def __init__(self, policy: Policy, sample: bool) -> None:
        self._device, self._sample = next(policy.parameters()).device, sample
        self._choose = Graphed(policy.choose, "Evaluation", self._device, policy.buffers)

    def __call__(self, obs: Obs, episode_seed: int, step: int) -> Array:
        batch = {key: torch.tensor(value, device=self._device)[None] for key, value in obs.items()}
        if self._sample:
            torch.manual_seed(derive_seed(episode_seed, step))
        action = self._choose(batch, self._sample)[0].cpu()
        if not action.isfinite().all():
            raise RunError(
                "The policy's action holds NaN or infinity, so its weights are broken. "
                "Use an earlier checkpoint."
            )
        return action.numpy()


def play(
    act: Actor, workers: Sequence[Worker], assignments: Sequence[Assignment]
) -> Iterator[tuple[int, EpisodeResult]]:
    """Yield (episode, result) as episodes end. One whose simulator fails is played again from its start."""
    upcoming = iter(assignments)
    current: dict[Worker, Assignment] = {}
    steps: dict[Worker, int] = {}

    def begin(worker: Worker, assignment: Assignment | None) -> None:
        if assignment is not None:
            current[worker], steps[worker] = assignment, 0
            worker.send("begin", assignment.seed, assignment.video_config, assignment.keep_trajectory)

    for worker in workers:
        begin(worker, next(upcoming, None))
    while current:
        for worker in wait_for_any(list(current)):
            assignment = current[worker]
            try:
                answer = worker.receive()
            except WorkerFailure as failure:
                worker.replace(failure, f"in the evaluation episode of seed {assignment.seed}")
                begin(worker, assignment)
                continue
            if isinstance(answer, EpisodeResult):
                worker.reset_failures()
                del current[worker]
                begin(worker, next(upcoming, None))
                yield assignment.episode, answer
            else:
                steps[worker] += 1
                worker.send("step", act(answer, assignment.seed, steps[worker]))
