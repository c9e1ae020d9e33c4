"""The flags of `pyrl run`, which are also the keyword arguments of `pyrl.run`."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunOptions:
    cfg_options: Sequence[str] | Mapping[str, Any] = ()
    work_dir: PathLike | None = None
    with_agent_type: bool = False
    agent_type_first: bool = False
    dev: bool = False
    clean_up: bool = False
    evaluation: bool = False
    test_name: str = "test"
    reg_loss: bool = False
    resume_from: PathLike | Sequence[PathLike] | None = None
    auto_resume: bool = False
    resume_keys_map: Sequence[str] = ()
    gpu_ids: Sequence[int] | None = None
    num_gpus: int | None = None
    sim_gpu_ids: Sequence[int] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int | None = None
    debug: bool = False
    cudnn_benchmark: bool = False
    dry_run: bool = False
    # `pyrl.Hook` objects, which no flag can give.
    hooks: Sequence[Any] = ()

    def report_idle_flags(self, cfg: Mapping[str, Any]) -> None:
        if "work_dir" in cfg:
            logger.info("The config's work_dir has no effect, as in ManiSkill2-Learn: use --work-dir.")
        if self.cudnn_benchmark:
            logger.info("--cudnn_benchmark has no effect, as in ManiSkill2-Learn.")
        if self.clean_up and (self.evaluation or self.auto_resume):
            logger.info(
                "--clean-up has no effect with --evaluation or --auto-resume, as in ManiSkill2-Learn."
            )
        if self.test_name != RunOptions.test_name and not self.evaluation:
            logger.info(
                "--test-name has no effect without --evaluation. Name a training run with --work-dir."
            )
        if self.evaluation and (self.hooks or cfg.get("custom_hooks")):
            logger.info("Hooks have no effect with --evaluation: they follow training.")
