"""Through custom_imports, makes every rank write the state that it ends with."""

import sys

# Simulator processes import this too, and have no trainer.
if "pyrl.launch" in sys.modules:
    import torch

    from pyrl.engine.trainer import Trainer

    def _run(self, run=Trainer.run):
        result = run(self)
        if self._group.size > 1:
            torch.save(self._agent.state_dict(), self._job.folder / f"rank{self._group.rank}.pt")
        return result

    Trainer.run = _run
