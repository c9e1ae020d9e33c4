"""What a finished run tells its user: the score, the files, and what to type next."""

import json
import logging
import shlex
from collections.abc import Mapping
from typing import Any

from pyrl.engine.hooks.base import RunResult
from pyrl.engine.job import Job
from pyrl.engine.run_dir import RunDir
from pyrl.engine.scores import headline
from pyrl.utils.files import short_path

logger = logging.getLogger(__name__)


def log_ending(job: Job, result: RunResult) -> None:
    folder, summary = job.folder, result.evaluation
    here = short_path(folder.path)
    scores = folder.path / (job.test_name or f"eval_{result.step}")
    files = {
        folder.checkpoint("final"): "the policy at the last step",
        folder.checkpoint("best"): "the policy at its best evaluation",
        folder.metrics: "every logged value",
    }
    files = {} if job.test_name else files
    files |= {scores / "summary.json": "the score", scores / "videos": "videos of its episodes"}
    names = {str(path.relative_to(folder.path)): what for path, what in files.items() if path.exists()}
    checkpoint = short_path(
        job.start.source if job.test_name and job.start.source else folder.checkpoint("final")
    )
    commands = [["eval", here]] if job.config.setup and not job.test_name else []
    commands += [["report", here], ["export", checkpoint, "policy.onnx"]]
    score = f": {headline(summary)}" if summary and "success_rate" in summary else ""
    lines = [f"\n{'Scored' if job.test_name else 'Finished at'} step {result.step:,}{score}."]
    if names:
        lines += [
            f"Files in {here}:",
            *(f"  {n:<{max(map(len, names))}}  {what}" for n, what in names.items()),
        ]
    lines += ["Next:", *(f"  {shlex.join(['pyrl', *command])}" for command in commands)]
    if summary and not job.test_name:
        _warn_if_worse(folder, summary)
    logger.info("%s", "\n".join(lines))


def _warn_if_worse(folder: RunDir, final: Mapping[str, Any]) -> None:
    """Only where the two 95% intervals are apart, so that chance seldom causes it."""
    path = folder.path / "eval_0" / "summary.json"
    first = json.loads(path.read_bytes()) if path.exists() else {}
    before, after = first.get("success_interval"), final.get("success_interval")
    if before and after and after[1] < before[0]:
        logger.warning(
            "Training lowered the success rate from %.2f to %.2f, so use %s. Next time, lower the actor's "
            "learning rate, or in residual RL agent_cfg.residual_scale.",
            *(first["success_rate"], final["success_rate"], short_path(folder.checkpoint("best"))),
        )
