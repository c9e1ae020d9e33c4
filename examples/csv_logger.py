"""A hook that logs one metric to a CSV file, and ends the run once that metric reaches a target."""

import pyrl
from pyrl.registry import HOOKS


@HOOKS.register_module()
class CsvLogger(pyrl.Hook):
    def __init__(self, metric: str = "test/success_rate", stop_at: float | None = None):
        self.metric, self.stop_at = metric, stop_at

    def before_run(self, run):
        self.path = run.work_dir / "curve.csv"
        # A resumed run keeps the lines up to its checkpoint.
        old = self.path.read_text().splitlines(True)[1:] if run.iterations and self.path.exists() else []
        kept = [line for line in old if int(line.split(",")[0]) <= run.step]
        self.path.write_text("".join(["step,value\n", *kept]))

    def after_iteration(self, step, metrics):
        if self.metric in metrics:
            with self.path.open("a") as file:
                file.write(f"{step},{metrics[self.metric]}\n")
            return self.stop_at is None or metrics[self.metric] < self.stop_at
