"""Checks the config and its envs before the long work, and reports together all that is wrong."""

import logging
from collections import Counter
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Literal

from pyrl.config.load import custom_imports
from pyrl.config.schema import Cfg, check_value
from pyrl.engine.hooks.base import check_hook_class
from pyrl.errors import InputError, Problems
from pyrl.launch.session import Session, local_rank
from pyrl.launch.simulators import worker_setup
from pyrl.sim.make import import_user_modules
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import Worker
from pyrl.spaces import EnvSpec
from pyrl.utils.logs import muted
from pyrl.utils.processes import first_imports

if TYPE_CHECKING:
    from pyrl.engine.config import RunConfig

_LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR"]
# These change no shape, so an evaluation env that differs only in them need not be built to be checked.
_EPISODE_RULES = {"ignore_dones", "horizon", "time_horizon_factor", "reward_scale", "use_cost", "fix_seed"}


def check_config(cfg: Cfg, session: Session) -> tuple["RunConfig", EnvSpec]:
    options, problems = session.options, Problems()
    level = check_value(cfg.get("log_level", "INFO"), _LogLevel, "log_level")
    session.log.console_level = logging.DEBUG if options.debug else getattr(logging, level)
    options.report_idle_flags(cfg)
    import_user_modules(custom_imports(cfg))
    setups: tuple[WorkerSetup, ...] = ()
    specs: list[EnvSpec] = []
    with ExitStack() as stack:
        probes: list[Worker] = []
        if cfg.get("env_cfg") is not None:
            with problems.gather():
                setups, to_build = _setups(cfg, session)
                probes = [stack.enter_context(closing(Worker(each, list))) for each in to_build]
        # Imported only now, so that torch loads while the children build their envs.
        with first_imports():
            from pyrl.engine.config import check_for_training, parse_config

        with problems.gather():
            specs = (
                [probe.spec for probe in probes]
                if cfg.get("env_cfg") is not None
                else [_spec_from_demos(cfg)]
            )
    with problems.gather():
        config = parse_config(cfg, specs[0] if specs else None, *setups)
        if config.runner != "offline" and cfg.get("env_cfg") is None:
            raise _env_is_missing()
        if not options.evaluation:
            check_for_training(config)
    for hook in options.hooks:
        with problems.gather():
            if isinstance(hook, type):
                raise InputError(f"run.hooks holds the class {hook.__name__}. Give an object of it.")
            check_hook_class(type(hook), "run.hooks")
    problems.raise_if_any()
    if any((other.obs, other.action) != (specs[0].obs, specs[0].action) for other in specs[1:]):
        raise InputError(
            f"eval_cfg.env_cfg changes the shapes that the policy sees, from {_shapes(specs[0])} "
            f"to {_shapes(specs[1])}. Make that change in env_cfg."
        )
    return config, specs[0]


def _setups(cfg: Cfg, session: Session) -> tuple[tuple[WorkerSetup, WorkerSetup], list[WorkerSetup]]:
    """For training and for evaluation, and those of them that must be built once."""
    placements = session.placements
    # The GPUs of all ranks, this one's first, since recording and conversion use them all.
    gpus = list(
        dict.fromkeys(gpu for each in (placements[local_rank()], *placements) for gpu in each.sim_gpus)
    )
    sharers = Counter(gpu for placement in placements for gpu in placement.sim_gpus)
    setup = worker_setup(cfg, gpus, ranks_per_gpu=max(sharers.values(), default=1))
    changes: Any = cfg["eval_cfg"].get("env_cfg") if isinstance(cfg.get("eval_cfg"), dict) else None
    if not isinstance(changes, dict):
        return (setup, setup), [setup]
    eval_setup = setup.for_evaluation(changes, gpus)
    if session.options.evaluation:
        return (eval_setup, eval_setup), [eval_setup]
    return (setup, eval_setup), [setup] if changes.keys() <= _EPISODE_RULES else [setup, eval_setup]


def _spec_from_demos(cfg: Cfg) -> EnvSpec:
    from pyrl.compat.config import demo_sections
    from pyrl.data.buffer_config import StockBufferConfig
    from pyrl.demos.prepare import spec_without_env

    agent_cfg = cfg.get("agent_cfg")
    agent_keys = agent_cfg.get("obs_keys") if isinstance(agent_cfg, dict) else None
    # Anything but a list of names is left to the algorithm, whose key it is.
    is_list = isinstance(agent_keys, (list, tuple)) and all(isinstance(name, str) for name in agent_keys)
    for key, section in demo_sections(cfg, is_offline=True).items():
        # The run's own parse of the section logs what there is to say of it.
        with muted():
            demos = StockBufferConfig.parse(section, key)
        if demos.buffer_filenames and cfg.get("eval_cfg") is None:
            return spec_without_env(demos, key, agent_keys if is_list and agent_keys else None)
    raise _env_is_missing()


def _env_is_missing() -> InputError:
    return InputError(
        "env_cfg is missing. Add it; only an offline agent with buffer_filenames and no eval_cfg needs none."
    )


def _shapes(spec: EnvSpec) -> dict[str, tuple[int, ...]]:
    return {**{key: entry.shape for key, entry in spec.obs.items()}, "action": spec.action.shape}
