"""A simulator back end: all that pyrl needs to know of a simulator, apart from its `Env`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.sim.env import Env, Interface, Step
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import Array

if TYPE_CHECKING:
    import torch

    from pyrl.sim.retracing.scene import Scene
    from pyrl.sim.vec.base import VecEnv
    from pyrl.sim.vec.episodes import InfoKeys


class Gpu(Protocol):
    @property
    def token(self) -> str:
        """How CUDA_VISIBLE_DEVICES names it."""

    @property
    def shares_bus(self) -> bool:
        """Whether another GPU of the machine has the same PCI bus number."""


class Backend(Interface):
    """Register a subclass with `@BACKENDS.register_module()`. Only `owns` and `make_env` are required.

    Every process of a run makes instances of its own, so they should keep no state. Import the simulator in
    `make_env` and not before, so that the launcher does not wait for it.
    """

    # Of the back ends that own a task, the highest gets it. pyrl's own are below 0.
    priority: ClassVar[int] = 0
    # The memory of a simulator process, for the run's estimate.
    process_bytes: ClassVar[float] = 350e6
    # Whether `pyrl demos record` writes states alone, to be converted later, rather than observations.
    records_raw_demos: ClassVar[bool] = False
    # Whether it has `open_scene`, which `pyrl demos augment` needs.
    can_retrace: ClassVar[bool] = False

    @abstractmethod
    def owns(self, env_name: str) -> bool: ...

    @abstractmethod
    def make_env(self, settings: EnvSettings) -> Env:
        """One env on the CPU, whatever `sim_backend` says: evaluation and demonstrations always use one."""

    # Finding a task.

    def may_own(self, env_name: str) -> bool:
        """Asked if no back end owns the task, for one that cannot tell until `task_names` has imported it."""
        return False

    def task_names(self) -> Iterable[str]:
        """For suggestions when a name is unknown. It may import the simulator."""
        return ()

    def install_hint(self, env_name: str) -> str:
        """A sentence for the error about an unknown task, if a missing package may be the cause."""
        return ""

    def task_class(self, env_name: str) -> type | None:
        """A task with no scripted expert of its own gets that of the nearest base class."""
        return None

    def task_code(self, env_name: str) -> list[Any]:
        """The classes, functions, module names and dicts whose change outdates cached demonstrations."""
        return [type(self)]

    # Starting a run.

    def before_custom_imports(self) -> None:
        """Prepare the process for the user's modules, which may import the simulator themselves."""

    def resolve(self, settings: EnvSettings, gpus: Sequence[Gpu]) -> Cfg:
        """Keys to lay over `env_cfg`. The launcher asks once, so that all simulators of a run agree."""
        return {}

    def renders_on_gpu(self, settings: EnvSettings, gpu: str, records_video: bool) -> bool:
        """If so, `rollout_cfg.max_procs_per_gpu` limits the number of simulator processes."""
        return False

    def can_batch(self, env_name: str) -> bool:
        return type(self).make_vec_env is not Backend.make_vec_env

    def make_vec_env(
        self, settings: EnvSettings, num_envs: int, device: "torch.device", info_keys: "InfoKeys"
    ) -> "VecEnv":
        """A batched simulation in the rank's own process, for `sim_backend="gpu"`: see `TorchVecEnv`."""
        raise InputError(f"{type(self).__name__} has no make_vec_env. Remove env_cfg.sim_backend.")

    # Converting demonstrations.

    def replay_step(self, env: Env, action: Array, state: Array) -> Step:
        """Take a recorded step again: the reward of `action`, and the observation of `state`."""
        return env.step(action, observe=False)._replace(obs=env.set_state(state))

    def convert_actions(
        self, env: Env, control_mode: str, actions: Array, states: Array | None
    ) -> Iterator[Array]:
        """An episode of another `control_mode`, as actions of the env's own.

        The call may disturb `env`. That is then reset, and executes each action before the next is asked for.
        """
        raise InputError(
            f"its control_mode is {control_mode!r}, but env_cfg.control_mode is "
            f"{env.spec.identity.get('control_mode')!r}, and {type(self).__name__} has no convert_actions. "
            "Change the config."
        )

    def open_scene(self, env: Env) -> "Scene":
        raise InputError(
            f"{type(self).__name__} has no open_scene, so {env.settings.env_name} is not retraced."
        )
