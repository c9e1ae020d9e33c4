"""DAgger from teacher to student: a visual policy drives, and a state policy labels what it visits."""

from dataclasses import replace
from typing import Any

import torch

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.common.cloning import Imitation, LossType
from pyrl.agents.common.gradients import Metrics
from pyrl.config.schema import Cfg, invalid
from pyrl.data.batch import Rollout, Sampler, TensorObs
from pyrl.data.formats.agreement import MUST_AGREE, differences
from pyrl.policies.base import Policy, State
from pyrl.registry import AGENTS
from pyrl.spaces import CRITIC_STATE, STATE, EnvSpec


@AGENTS.register_module()
class DAgger(Algorithm):
    class Config(Algorithm.Config):
        actor_cfg: Cfg
        # None is the one that teacher_cfg trains.
        teacher: str | None = None
        loss_type: LossType = "l1_loss"

    runner = "off_policy"
    warms_up_with_policy = True
    console_metrics = {"dagger/abs_err": "action error"}

    @classmethod
    def checkpoints_to_load(cls, cfg: Config) -> dict[str, str]:
        return {} if cfg.teacher is None else {"teacher": cfg.teacher}

    def __init__(self, cfg: Config, context: Context) -> None:
        if "teacher" not in context.policies:
            raise invalid("teacher", "is missing. Name a checkpoint, or add a teacher_cfg that trains one.")
        super().__init__(cfg, context)
        self._teacher = context.policies["teacher"].to(self.device)
        self._sources = _what_the_teacher_reads(self._teacher, self.spec)
        self._imitation = Imitation(self, self.add_optimizer("actor", self.policy.actor), cfg, "dagger")

    def explore(self, obs: TensorObs, state: State) -> Any:
        """Its own mistakes are what the student must see, so it adds no noise."""
        return *self.policy.step(obs, state, True), {}

    @torch.no_grad()
    def translate(self, rollout: Rollout) -> Rollout:
        seen = {
            key: rollout.obs[source][: len(rollout)].to(self.device) for key, source in self._sources.items()
        }
        # From a fresh state, a chunked teacher plans for where the student really is.
        return replace(
            rollout, actions=self._teacher.step(seen, self._teacher.start_state(len(rollout)), True)[0]
        )

    def update(self, replay: Sampler, demos: Sampler | None, progress: float) -> Metrics:
        return self._imitation.step(replay)

    def why_demos_are_unused(self) -> str | None:
        return "agent_cfg.clone_cfg has no steps"


def _what_the_teacher_reads(teacher: Policy, spec: EnvSpec) -> dict[str, str]:
    """For each of its inputs, the env's entry."""
    theirs, ours = teacher.spec.identity, spec.identity
    # A teacher that reads more than a state shares the student's observation.
    reads_state = list(teacher.inputs) == [STATE] and CRITIC_STATE in spec.obs
    for key in differences(theirs, ours, ("env_name", "control_mode") if reads_state else MUST_AGREE):
        raise invalid(
            "teacher",
            f"was trained with {key}={theirs[key]!r}, but env_cfg has {ours[key]!r}. Match them, "
            "or for a teacher that reads the state, set env_cfg.critic_state=True.",
        )
    if teacher.spec.action != spec.action:
        raise invalid("teacher", f"has actions of shape {teacher.spec.action.shape}. Give one of this env.")
    if getattr(teacher.initial_state(1).get("history"), "shape", (1, 1))[1] > 1:
        raise invalid(
            "teacher", "reads a history, but must label single observations. Train it with obs_steps=1."
        )
    sources = {key: CRITIC_STATE if reads_state else key for key in teacher.inputs}
    for key, source in sources.items():
        if (wanted := teacher.inputs[key]) != spec.obs.get(source):
            offered = spec.obs[source].shape if source in spec.obs else "none"
            remedy = (
                "Set env_cfg.critic_state=True, and relative_poses as the teacher had it."
                if list(sources) == [STATE]
                else "Give env_cfg the observation keys of the teacher's, such as point_sampling."
            )
            raise invalid(
                "teacher",
                f"reads {key} of shape {wanted.shape}, but this env's {source} is {offered}. {remedy}",
            )
    return sources
