"""Finds the back end of a task, and builds its env."""

from pyrl.config.imports import CustomImports
from pyrl.config.schema import Cfg
from pyrl.errors import InputError, suggest
from pyrl.registry import BACKENDS, entries
from pyrl.sim.backend import Backend
from pyrl.sim.env import Env
from pyrl.sim.settings import EnvSettings


def backends() -> list[Backend]:
    """In the order in which they are asked."""
    found = []
    for name, kind in entries(BACKENDS).items():
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            raise InputError(f"{name} is registered in BACKENDS, so it must subclass pyrl.Backend.")
        found.append(kind())
    return sorted(found, key=lambda backend: -backend.priority)


def find_backend(env_name: str) -> Backend:
    """It imports no simulator, unless to suggest a name in its error."""
    known = backends()
    owner = next((backend for backend in known if backend.owns(env_name)), None)
    owner = owner or next((backend for backend in known if backend.may_own(env_name)), None)
    if owner is None:
        raise _unknown_task(env_name)
    return owner


def import_user_modules(imports: CustomImports) -> None:
    if imports.modules:
        for backend in backends():
            backend.before_custom_imports()
        imports.apply()


def make_env(env_cfg: Cfg | EnvSettings) -> Env:
    settings = env_cfg if isinstance(env_cfg, EnvSettings) else EnvSettings.from_cfg(env_cfg)
    name = settings.env_name
    backend = find_backend(name)
    if not backend.owns(name) and name not in backend.task_names():
        raise _unknown_task(name)
    # Refused here, a task that cannot be batched stops the run before its demonstrations are made.
    if settings.is_batched and not backend.can_batch(name):
        raise InputError(
            f"env_cfg.sim_backend is 'gpu', but {name} has no batched simulation in its back end, "
            f"{type(backend).__name__}. Remove the key, or give the task one: a Gymnasium task needs a "
            "vector_entry_point that takes num_envs and a torch device, and your own back end make_vec_env."
        )
    env = backend.make_env(settings)
    if not (isinstance(env, Env) and hasattr(env, "settings")):
        raise InputError(
            f"{type(backend).__name__}.make_env gave a {type(env).__name__}, but must give a pyrl.Env whose "
            "constructor has called super().__init__(settings, task_horizon)."
        )
    if settings.extra_wrappers and not env.applies_wrappers:
        from pyrl.sim.wrappers.wrapped_env import WrappedEnv

        env = WrappedEnv(env)
    env.backend = backend
    return env


def _unknown_task(name: str) -> InputError:
    known = {task for backend in backends() for task in backend.task_names()}
    advice = [suggest(name, known), *filter(None, (backend.install_hint(name) for backend in backends()))]
    return InputError(
        f"env_cfg.env_name is {name!r}, which is not a registered task. {' '.join(advice)} "
        "Your own tasks are found through custom_imports."
    )
