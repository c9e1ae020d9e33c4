"""Through custom_imports, makes every rank write the state that it ends with."""

import sys

# Simulator processes import this too, and have no trainer.
if "pyrl.launch" in sys.modules:
    import torch

    from pyrl.engine.trainer import Trainer

    def _run(self, run=Trainer.run):
        result = run(self)
        if self._group.size > 1:
            state = self._agent.state_dict()
            if self._curriculum is not None:
                state["frontiers"] = torch.tensor(self._curriculum.starts.frontiers)
            torch.save(state, self._job.folder / f"rank{self._group.rank}.pt")
        return result

    Trainer.run = _run
