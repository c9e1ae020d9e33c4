"""What a finished run tells its user: the score, the files, and what to type next."""

import logging
import shlex

from pyrl.engine.hooks.base import RunResult
from pyrl.engine.job import Job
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
    logger.info("%s", "\n".join(lines))
