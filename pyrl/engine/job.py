"""Everything that the launcher has decided and checked, as each rank receives it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.build import build_algorithm, build_policy
from pyrl.data.batch import SampleSpec
from pyrl.engine.config import RunConfig
from pyrl.engine.hooks.base import RunResult
from pyrl.engine.plan import Plan
from pyrl.engine.restore import Start, load_policy, restore_algorithm, restore_policy, stored_architectures
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.policies.base import Policy
from pyrl.spaces import EnvSpec


@dataclass(frozen=True)
class DataFiles:
    demos: list[Path] = field(default_factory=list)
    # Transitions that an off-policy replay buffer starts with.
    replay: list[Path] = field(default_factory=list)
    # The files as they were when they were checked. A rank opens them minutes or hours later.
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    config: RunConfig
    spec: EnvSpec
    plan: Plan
    folder: RunDir
    start: Start
    # Set for --evaluation: the folder that the results go to, and --reg-loss.
    test_name: str | None = None
    regression_loss: bool = False
    data: DataFiles = field(default_factory=DataFiles)
    # That of `teacher_cfg`: untrained while the job is checked, and then its checkpoint.
    teacher: Policy | Path | None = None

    @property
    def sample_spec(self) -> SampleSpec:
        """What is read from the demonstrations."""
        return (
            self.config.algorithm.demo_request(self.config.agent) if self.test_name is None else SampleSpec()
        )

    def build_algorithm(self, context: Context) -> Algorithm:
        """For one rank, in the state that the run starts from."""
        cfg = self.config.agent.model_copy(
            update={"batch_size": self.plan.ranks[context.group.rank].batch_size}
        )
        policies = {}
        if (teacher := self.teacher) is not None:
            policies["teacher"] = load_policy(teacher) if isinstance(teacher, Path) else teacher
        for key, path in self.config.algorithm.checkpoints_to_load(cfg).items():
            try:
                policies[key] = load_policy(path)
            except InputError as error:
                raise InputError(f"agent_cfg.{key}: {error}") from error
        with stored_architectures(self.start.checkpoint):
            algorithm = build_algorithm(self.config.algorithm, cfg, replace(context, policies=policies))
        restore_algorithm(algorithm, self.start)
        return algorithm

    def build_policy(self) -> Policy:
        """The checkpoint's policy alone, as --evaluation needs it."""
        assert self.start.checkpoint is not None
        with stored_architectures(self.start.checkpoint):
            policy = build_policy(self.config.algorithm, self.config.agent, self.spec)
        return restore_policy(policy, self.start.checkpoint, self.start.source)

    def result(self, step: int, evaluation: dict[str, Any] | None = None) -> RunResult:
        return RunResult(self.plan.to_dict(), self.folder.path, step, evaluation)
