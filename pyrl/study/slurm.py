"""A sweep as a Slurm job array, in which each task is a plain `pyrl run`."""

import os
import shlex
import sys

from pyrl.study.packing import Resources
from pyrl.study.sweep import Sweep

# For a run that is not told its cores. The machine that writes the script says nothing about the cluster's.
_USUAL_CORES = 4


def array_script(sweep: Sweep, asked: Resources) -> str:
    options = sweep.options
    gpus = asked.gpus_per_run if asked.device == "cuda" or sweep.packing.gpu_sets else 0
    gpus = 0 if asked.device == "cpu" else gpus
    common = [sys.executable, "-m", "pyrl", "run", options.config, "--auto-resume"]
    common += ["--device", "cuda", "--num-gpus", str(gpus)] if gpus else ["--device", "cpu"]
    lines = [
        "#!/bin/bash",
        "#SBATCH --job-name=pyrl-sweep",
        f"#SBATCH --array=0-{len(sweep.trials) - 1}",
        f"#SBATCH --cpus-per-task={asked.cores_per_run or _USUAL_CORES * max(1, gpus)}",
        *[f"#SBATCH --gpus-per-node={gpus}"] * bool(gpus),
        "#SBATCH --requeue --signal=B:USR1@120",
        "# Give the partition and the time limit to sbatch. Submitting it again continues unfinished runs.",
        f"cd {shlex.quote(os.getcwd())} || exit",  # noqa: PTH109
        'case "$SLURM_ARRAY_TASK_ID" in',
    ]
    for index, trial in enumerate(sweep.trials):
        own = ["--seed", str(trial.seed), "--work-dir", str(sweep.run_dir(trial).path)]
        own += ["--cfg-options", *trial.setting.overrides] if trial.setting.overrides else []
        lines.append(f"  {index}) exec {shlex.join([*common, *own])} ;;")
    return "\n".join([*lines, '  *) echo "Submit this with sbatch." >&2; exit 2 ;;', "esac", ""])
