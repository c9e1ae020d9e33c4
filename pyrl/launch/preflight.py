"""Checks the config and its envs before the long work, and reports together all that is wrong."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyrl.config.schema import Cfg
from pyrl.errors import InputError, Problems
from pyrl.launch.devices import Placement
from pyrl.launch.simulators import worker_setup
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import Worker
from pyrl.spaces import EnvSpec

if TYPE_CHECKING:
    from pyrl.engine.recipe import Recipe

# These change no shape, so an evaluation env that differs only in them need not be built to be checked.
_EPISODE_RULES = {"ignore_dones", "horizon", "time_horizon_factor", "reward_scale", "use_cost", "fix_seed"}


@dataclass(frozen=True)
class Checked:
    recipe: "Recipe"
    spec: EnvSpec
    setup: WorkerSetup | None
    eval_setup: WorkerSetup | None
    config_files: Sequence[Path]


def check_config(cfg: Cfg, placement: Placement, evaluating: bool, files: Sequence[Path] = ()) -> Checked:
    problems = Problems()
    setup = eval_setup = None
    with ExitStack() as stack:
        probes: list[Worker] = []
        if cfg.get("env_cfg") is not None:
            with problems.gather():
                setup, eval_setup, to_build = _setups(cfg, placement, evaluating)
                probes = [stack.enter_context(closing(Worker(each, list))) for each in to_build]
        # Imported only now, so that torch loads while the children build their envs.
        from pyrl.engine.recipe import check_for_training, read_recipe

        with problems.gather():
            recipe = read_recipe(cfg)
            if not evaluating:
                check_for_training(recipe)
        with problems.gather():
            specs = [probe.spec for probe in probes]
    problems.raise_if_any()
    if any((other.obs, other.action) != (specs[0].obs, specs[0].action) for other in specs[1:]):
        raise InputError(
            f"eval_cfg.env_cfg changes the shapes that the policy sees, from {_shapes(specs[0])} "
            f"to {_shapes(specs[1])}. Make that change in env_cfg."
        )
    return Checked(recipe, specs[0] if specs else _spec_without_env(recipe), setup, eval_setup, files)


def _setups(
    cfg: Cfg, placement: Placement, evaluating: bool
) -> tuple[WorkerSetup, WorkerSetup, list[WorkerSetup]]:
    """For training and for evaluation, and those of them that must be built once."""
    setup = worker_setup(cfg, placement.sim_cards)
    changes: Any = cfg["eval_cfg"].get("env_cfg") if isinstance(cfg.get("eval_cfg"), dict) else None
    if not isinstance(changes, dict):
        return setup, setup, [setup]
    eval_setup = setup.for_evaluation(changes, placement.sim_cards)
    if evaluating:
        return eval_setup, eval_setup, [eval_setup]
    return setup, eval_setup, [setup] if changes.keys() <= _EPISODE_RULES else [setup, eval_setup]


def _spec_without_env(recipe: "Recipe") -> EnvSpec:
    from pyrl.data.formats.search import find_files
    from pyrl.demos.prepare import spec_from_demos

    demos = recipe.demos
    if recipe.regime != "offline" or recipe.evaluation is not None or not (demos and demos.buffer_filenames):
        raise InputError(
            "env_cfg is missing. Add it; only BC with buffer_filenames and no eval_cfg needs none."
        )
    return spec_from_demos(
        find_files(demos.buffer_filenames, f"{recipe.demo_key}.buffer_filenames"), demos.keys_map
    )


def _shapes(spec: EnvSpec) -> dict[str, tuple[int, ...]]:
    return {**{key: entry.shape for key, entry in spec.obs.items()}, "action": spec.action.shape}
