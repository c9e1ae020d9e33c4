"""`pyrl run`, from the flags to the result."""

import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal

from pyrl.config.load import ConfigSource, config_name, custom_imports, load_config
from pyrl.config.values import check_value
from pyrl.errors import PyrlError, Stopped
from pyrl.launch.options import RunOptions
from pyrl.launch.preflight import check_config
from pyrl.launch.seating import local_placements, local_rank, under_torchrun
from pyrl.launch.signals import StopGuard
from pyrl.logs import logging_to_console
from pyrl.sim.imports import import_user_modules

if TYPE_CHECKING:
    from pyrl.engine.job import RunResult

logger = logging.getLogger(__name__)

_LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR"]


def run(config: ConfigSource, options: RunOptions) -> "RunResult":
    # So that GPU ids mean what nvidia-smi shows.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    rank = int(os.environ["RANK"]) if under_torchrun() else 0
    with logging_to_console(rank=rank) as log, StopGuard() as guard, ExitStack() as stack:
        try:
            cfg = load_config(config, options.cfg_options)
            level = check_value(cfg.get("log_level", "INFO"), _LogLevel, "log_level")
            log.console_level = logging.DEBUG if options.debug else getattr(logging, level)
            if "work_dir" in cfg:
                logger.info("The config's work_dir has no effect, as in ManiSkill2-Learn: use --work-dir.")
            if options.cudnn_benchmark:
                logger.info("--cudnn_benchmark has no effect, as in ManiSkill2-Learn.")
            import_user_modules(custom_imports(cfg))
            placements = local_placements(options)
            checked = check_config(cfg, placements[local_rank()], options.evaluation)
            # check_config has loaded torch by now; importing this sooner would delay its simulators.
            from pyrl.launch.launcher import Launcher

            return Launcher(checked, options, config_name(config), placements, log, guard, stack).launch()
        except (PyrlError, Stopped) as error:
            # The caller shows it; the run's own log should end with it too.
            logger.error("%s", error, extra={"console": False})
            raise
