"""Through custom_imports, makes every rank write the state that it ends with."""

import sys

# Simulator processes import this too, and have no trainer.
if "pyrl.launch" in sys.modules:
    import torch

    from pyrl.engine.trainer import Trainer

    def _run(self, run=Trainer.run):
        result = run(self)
        if self._group.size > 1:
            state = self.algorithm.state_dict()
            if curriculum := self._hooks.state_dict().get("ReverseCurriculum"):
                state["frontiers"] = torch.tensor(curriculum["frontiers"])
            torch.save(state, self._job.folder.path / f"rank{self._group.rank}.pt")
        return result

    Trainer.run = _run
