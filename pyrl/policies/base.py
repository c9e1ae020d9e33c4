"""The policy: all that is needed to act, and nothing that is only needed to learn."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pyrl.config.schema import check_methods
from pyrl.errors import InputError
from pyrl.networks.inputs import TensorObs, blank_obs, for_policy
from pyrl.networks.running_stats import ObsNormalizer
from pyrl.policies.user_obs import batch_of_one, checked_obs
from pyrl.spaces import Array, EnvSpec, Obs

# What a policy remembers within an episode, such as a history or queued actions. The first axis is the env.
State = dict[str, Tensor]

# Not 2, which a wrong shape could match by chance.
_TRIAL_ENVS = 5


class Policy(nn.Module):
    """A subclass implements `step`, and `initial_state` if it has a memory.

    The caller keeps the state of each env, and restores it when an episode starts. So one policy can serve
    interleaved episodes.
    """

    # If set, `agent_cfg.obs_norm` adds no normalizer, and the algorithm's `fit_normalizer` sees to it.
    normalizes_itself = False

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.spec = spec
        # The observation entries that the action depends on.
        self.inputs = dict(spec.for_policy.obs)
        # What its algorithm observes and does, where part of the policy counts as the env.
        self.learning_spec = spec
        # Set by `agent_cfg.obs_norm`.
        self.normalizer: ObsNormalizer | None = None
        # Set by `load_policy`, since a spec of several tasks does not tell `env_cfg.relative_poses`.
        self.relative_poses = False
        self._own_state: State = {}
        self._preprocessor: Callable[..., Obs] | None = None

    def initial_state(self, num_envs: int) -> State:
        return {}

    def step(self, obs: TensorObs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        """One action for each env, and the next state. It must not change `state` in place."""
        raise InputError(f"{type(self).__name__} has no `step(obs, state, deterministic)`. Define it.")

    def normalize(self, obs: TensorObs) -> TensorObs:
        return obs if self.normalizer is None else self.normalizer(obs)

    def forward(self, obs: TensorObs) -> Tensor:
        """The deterministic action of a policy without state."""
        return self.step(obs, {}, True)[0]

    @property
    def device(self) -> torch.device:
        return next((x.device for x in chain(self.parameters(), self.buffers())), torch.device("cpu"))

    def start_state(self, num_envs: int) -> State:
        """`initial_state` on the policy's device."""
        return {name: value.to(self.device) for name, value in self.initial_state(num_envs).items()}

    def reset(self) -> None:
        """Make `act` forget its history and its queued actions, as a new episode needs."""
        self._own_state, self._preprocessor = {}, None

    def preprocess(self, raw_obs: Any, task: str | None = None, ground_height: float | None = None) -> Obs:
        """One observation of a stock simulator, or of a real robot, as a batch of one for `act`.

        `task` names the episode's task, if there were several. Points up to `ground_height` are dropped.
        """
        # Imported here, since acting on ready observations needs no Gymnasium.
        from pyrl.sim.raw_observations import Preprocessor

        self._preprocessor = self._preprocessor or Preprocessor(self.spec, self.relative_poses)
        return batch_of_one(self._preprocessor(raw_obs, task, ground_height), self.inputs)

    @torch.no_grad()
    def act(self, obs: Array | Mapping[str, Any]) -> Array:
        """Deterministic actions for a batch of NumPy observations; a plain array is the state.

        A cloud may have any number of points, with colours as floats in [0, 1] or as bytes.
        """
        device = self.device
        tensors = {
            key: torch.tensor(value, device=device) for key, value in checked_obs(obs, self.inputs).items()
        }
        count = len(next(iter(tensors.values())))
        state = self._own_state or self.start_state(count)
        if other := next((len(value) for value in state.values() if len(value) != count), None):
            raise InputError(
                f"{type(self).__name__} remembers {other} env(s), but this batch has {count}. "
                "Call policy.reset() first."
            )
        was_training = self.training
        try:
            actions, self._own_state = self.eval().step(tensors, state, True)
        finally:
            self.train(was_training)
        return actions.cpu().numpy()


@torch.no_grad()
def check_policy(policy: Policy) -> None:
    """Take a step on blank observations, so that a wrong shape shows before any long work."""
    check_methods(type(policy), Policy, ("initial_state", "step"))
    name, state = type(policy).__name__, policy.start_state(_TRIAL_ENVS)
    if wrong := [key for key, value in state.items() if value.shape[:1] != (_TRIAL_ENVS,)]:
        raise InputError(
            f"{name}.initial_state gives {wrong[0]!r} a first axis that is not num_envs. Fix it."
        )
    check_acting(
        policy,
        lambda obs, state: policy.step(for_policy(obs), state, True),
        f"{name}.step",
        "actions",
        "state",
    )


@torch.no_grad()
def check_acting(policy: Policy, act: Callable[[TensorObs, State], Any], name: str, *parts: str) -> None:
    """`act` must return the `parts`: actions, the next state, and any further dict of tensors."""
    state = policy.eval().start_state(_TRIAL_ENVS)
    result = act(blank_obs(policy.spec, _TRIAL_ENVS, policy.device), state)
    kinds = [Tensor, *[dict] * (len(parts) - 1)]
    if not (isinstance(result, tuple) and len(result) == len(kinds) and all(map(isinstance, result, kinds))):
        raise InputError(f"{name} returns a {type(result).__name__}, but must return ({', '.join(parts)}).")
    wanted = {"actions": (_TRIAL_ENVS, *policy.spec.action.shape), **_shapes(state)}
    if (found := _shapes({"actions": result[0], **result[1]})) != wanted:
        raise InputError(f"For {_TRIAL_ENVS} envs, {name} returns {found}, but must return {wanted}.")
    for part, tensors in zip(parts[2:], result[2:], strict=True):
        for key, value in tensors.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (_TRIAL_ENVS,):
                raise InputError(f"{name} must return {part}[{key!r}] as a tensor with the env first.")


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in tensors.items()}
