"""`pyrl run`, from the flags to the result."""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from pyrl.config.load import ConfigSource, config_name, custom_imports, load_config_and_files
from pyrl.config.schema import check_value
from pyrl.errors import PyrlError, Stopped
from pyrl.launch.devices import Placement
from pyrl.launch.options import RunOptions
from pyrl.launch.preflight import Checked, check_config
from pyrl.launch.seating import (
    count_local_ranks,
    global_rank,
    local_placements,
    ranks_per_sim_card,
    under_torchrun,
    with_all_sim_cards,
)
from pyrl.launch.signals import StopGuard
from pyrl.sim.make import import_user_modules
from pyrl.utils.logs import RunLog, logging_to_console
from pyrl.utils.streams import forgiving_output

if TYPE_CHECKING:
    from pyrl.engine.job import RunResult

logger = logging.getLogger(__name__)

_LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR"]


def run(config: ConfigSource, options: RunOptions) -> "RunResult":
    # So that GPU ids mean what nvidia-smi shows.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # OpenMP's threads spin for milliseconds between operations, which on shared cores starves the one that
    # they wait for. This is its own setting for too few cores, and must be made before torch loads.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    with (
        forgiving_output(),
        logging_to_console(rank=global_rank()) as log,
        StopGuard() as guard,
        ExitStack() as stack,
    ):
        try:
            if under_torchrun():
                from pyrl.launch.rank import join_torchrun

                # Joined first, so that what is wrong on one machine stops all of them.
                group = stack.enter_context(join_torchrun(options.device, guard))
                ranks = count_local_ranks(group)
                checked, placements = group.agree(lambda: _check(config, options, log, ranks))
            else:
                group, (checked, placements) = None, _check(config, options, log)
            # torch is loaded by now; importing this sooner would delay the simulators of the check.
            from pyrl.launch.launcher import Launcher

            return Launcher(checked, options, config_name(config), placements, log, guard, stack).launch(
                group
            )
        except (PyrlError, Stopped) as error:
            # The caller shows it; the run's own log should end with it too.
            logger.error("%s", error, extra={"console": False})
            raise


def _check(
    config: ConfigSource, options: RunOptions, log: RunLog, ranks: int | None = None
) -> tuple[Checked, list[Placement]]:
    cfg, files = load_config_and_files(config, options.cfg_options)
    level = check_value(cfg.get("log_level", "INFO"), _LogLevel, "log_level")
    log.console_level = logging.DEBUG if options.debug else getattr(logging, level)
    if "work_dir" in cfg:
        logger.info("The config's work_dir has no effect, as in ManiSkill2-Learn: use --work-dir.")
    if options.cudnn_benchmark:
        logger.info("--cudnn_benchmark has no effect, as in ManiSkill2-Learn.")
    import_user_modules(custom_imports(cfg))
    placements = local_placements(options, ranks)
    checked = check_config(cfg, with_all_sim_cards(placements), options.evaluation, files)
    if checked.setup is not None and checked.eval_setup is not None:
        sharing = partial(replace, ranks_per_gpu=ranks_per_sim_card(placements))
        checked = replace(checked, setup=sharing(checked.setup), eval_setup=sharing(checked.eval_setup))
    return checked, placements
