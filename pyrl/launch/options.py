"""The flags of `pyrl run`, which are also the keyword arguments of `pyrl.run`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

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
