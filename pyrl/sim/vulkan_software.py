"""A software Vulkan driver inside the Python environment, for ManiSkill3, which cannot start without one.

`python -m pyrl.sim.vulkan_software` installs it where no Vulkan device works.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pyrl.errors import InputError, PyrlError, RunError
from pyrl.sim.vulkan.choice import (
    INSTALL_LAVAPIPE,
    bundled_driver,
    fall_back_to_software,
    lavapipe_folder,
    probe_vulkan,
    visible_gpu,
)

# SAPIEN refuses Debian 12's lavapipe, and 26.2 drops its directional lights.
PACKAGE = "mesa-lavapipe=26.1.6"
_INSTALLERS = ("micromamba", "mamba", "conda")


def ensure_vulkan(force: bool = False) -> str:
    """Returns a sentence on what will render."""
    fall_back_to_software(visible_gpu())
    report = probe_vulkan(visible_gpu())
    if report.lit and not force:
        return f"Vulkan works, on {report.device}."
    _install(report.problem or "--force was given")
    probe_vulkan.cache_clear()
    fall_back_to_software(visible_gpu())
    report = probe_vulkan(visible_gpu())
    if not report.lit:
        named = [name for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") if os.environ.get(name)]
        remedy = f"Unset {' and '.join(named)}, which hides it." if named else report.remedy
        raise RunError(f"lavapipe is installed in {lavapipe_folder()}, but {report.problem}. {remedy}")
    return f"Installed lavapipe in {lavapipe_folder()}. Vulkan works, on {report.device}."


def _install(reason: str) -> None:
    # A shell that has activated one of them may know it only as a function, and by these variables.
    candidates = [*_INSTALLERS, os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")]
    installer = next((path for name in candidates if name and (path := shutil.which(name))), None)
    if installer is None:
        raise InputError(
            f"ManiSkill3 needs a Vulkan device, but {reason}. Its software driver, {PACKAGE}, comes from "
            "conda-forge, and none of micromamba, mamba and conda is on the PATH. Install one of them and "
            f"{INSTALL_LAVAPIPE}, or install the Vulkan driver of a GPU."
        )
    folder = lavapipe_folder()
    print(f"Installing {PACKAGE} into {folder}, because {reason}.", flush=True)
    # What an interrupted attempt left would make the installer refuse the folder.
    shutil.rmtree(folder, ignore_errors=True)
    source = ["--override-channels", "--channel", "conda-forge"]
    command = [installer, "create", "--quiet", "--yes", "--prefix", str(folder), *source, PACKAGE]
    if subprocess.run(command, check=False).returncode != 0 or bundled_driver() is None:
        shutil.rmtree(folder, ignore_errors=True)
        raise RunError(
            f"{Path(installer).name} could not install {PACKAGE}; see its message above. "
            f"Check that it reaches conda-forge, and {INSTALL_LAVAPIPE}."
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pyrl.sim.vulkan_software", description=__doc__)
    parser.add_argument("--force", action="store_true", help="even if a GPU works, for runs without one")
    try:
        print(ensure_vulkan(parser.parse_args().force))
    except PyrlError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
