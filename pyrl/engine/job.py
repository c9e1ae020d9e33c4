"""Everything that the launcher has decided and checked, as each rank receives it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrl.engine.checkpoints import Checkpoint, ReferenceCheckpoint, RunProgress
from pyrl.engine.recipe import Recipe
from pyrl.engine.sizes import Plan
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import EnvSpec


@dataclass(frozen=True)
class Start:
    """Where a run begins."""

    progress: RunProgress
    checkpoint: Checkpoint | ReferenceCheckpoint | None = None
    source: Path | None = None
    # The checkpoint's own run goes on, rather than a new one starting from its weights.
    continues: bool = False


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    plan: Plan
    spec: EnvSpec
    folder: Path
    start: Start
    # None where learning is offline and the simulator is absent.
    setup: WorkerSetup | None = None
    eval_setup: WorkerSetup | None = None
    demo_files: list[Path] = field(default_factory=list)
    # Transitions that an off-policy replay buffer starts with.
    replay_files: list[Path] = field(default_factory=list)
    # Of both kinds of file, as they were when they were checked. A rank opens them minutes or hours later.
    file_stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    # Set for --evaluation: the folder that the results go to, and --reg-loss.
    test_name: str | None = None
    regression_loss: bool = False


@dataclass(frozen=True)
class RunResult:
    """What `pyrl.run` returns. A dry run has only a plan."""

    plan: dict[str, Any]
    work_dir: Path | None = None
    step: int = 0
    # The content of the last evaluation's summary.json.
    evaluation: dict[str, Any] | None = None
