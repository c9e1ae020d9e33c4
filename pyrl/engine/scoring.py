"""`--evaluation`: scores a checkpoint. It needs no optimiser, and demonstrations only for --reg-loss."""

import json
import logging
from contextlib import closing
from typing import Any

import torch

from pyrl.data.batch import SampleSpec
from pyrl.data.formats.reading import unchanged
from pyrl.distributed import Group
from pyrl.engine.checkpoints import Checkpoint
from pyrl.engine.evaluation import EvaluationSite
from pyrl.engine.job import Job, RunResult
from pyrl.engine.restoring import changed_settings, restore_policy
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.scores import describe
from pyrl.policies.actor import Policy, build_policy

logger = logging.getLogger(__name__)

_REGRESSION_ROWS = 256


def score_checkpoint(job: Job, group: Group, device: torch.device) -> RunResult:
    start, share, folder = job.start, job.plan.ranks[group.rank], RunFolder(job.folder)
    assert start.checkpoint is not None and job.test_name is not None
    policy = build_policy(job.recipe.cfg["agent_cfg"], job.spec)
    policy = restore_policy(policy, start.checkpoint, start.source).to(device)
    summary: dict[str, Any] = {"checkpoint": str(start.source), "step": start.progress.step}
    if isinstance(start.checkpoint, Checkpoint):
        summary["changed_since_training"] = list(
            changed_settings(start.checkpoint, job.recipe.cfg, job.spec, True)
        )
    if job.regression_loss and group.is_leader:
        summary |= (losses := _regression_loss(policy, job, device))
        folder.write(folder.regression(job.test_name), json.dumps(summary), keep_earlier=True)
        logger.info("Against the demonstrations: %s.", ", ".join(f"{k} {v:.5f}" for k, v in losses.items()))
    if job.recipe.evaluation is not None and job.eval_setup is not None:
        site = EvaluationSite(
            job.eval_setup.on_gpus(share.sim_gpus), group, share.cores, folder, job.test_name, is_test=True
        )
        summary = job.recipe.evaluation.run(policy, site, start.progress.seed, **summary)
        if group.is_leader:
            logger.info("%s: %s.", start.source, describe(summary))
    return RunResult(job.plan.to_dict(), job.folder, start.progress.step, summary)


def _regression_loss(policy: Policy, job: Job, device: torch.device) -> dict[str, float]:
    assert job.recipe.demos is not None
    errors = []
    with (
        unchanged(job.file_stamps),
        closing(job.recipe.demos.open_stream(job.demo_files, job.spec, SampleSpec(), device=device)) as demos,
    ):
        for left in range(len(demos), 0, -_REGRESSION_ROWS):
            batch = demos.sample(min(left, _REGRESSION_ROWS))
            errors.append((policy.choose(batch.obs) - batch.actions).float())
    error = torch.cat(errors)
    return {"mse_loss": error.square().mean().item(), "abs_err": error.abs().mean().item()}
