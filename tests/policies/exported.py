"""An exported file, driven as docs/deployment.md describes: from its JSON alone."""

import json
from pathlib import Path

import numpy as np
import torch

from pyrl.spaces import leaves


class Exported:
    def __init__(self, path, batch=1):
        self.description = json.loads(Path(f"{path}.json").read_text())
        self.memory = {
            name: np.full((batch, *entry["shape"][1:]), entry["initial"], entry["dtype"])
            for name, entry in self.description.get("memory", {}).items()
        }
        self._session = self._module = None
        if path.suffix == ".onnx":
            import onnxruntime

            # Or a file that samples points would draw others in each run of a test.
            onnxruntime.set_seed(0)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._session = onnxruntime.InferenceSession(path, options)
        else:
            self._module = torch.export.load(path).module()

    def act(self, obs):
        given = dict(leaves(obs))
        inputs = {key: np.array(given[key], e["dtype"]) for key, e in self.description["inputs"].items()}
        if self._session is not None:
            entries = self.description.get("memory", {})
            inputs |= {entry["input"]: self.memory[name] for name, entry in entries.items()}
            actions, *memory = self._session.run(
                ["actions", *(e["output"] for e in entries.values())], inputs
            )
            self.memory = dict(zip(entries, memory, strict=True))
            return actions
        if not self.memory:
            return self._module(_tensors(inputs)).numpy()
        actions, memory = self._module(_tensors(inputs), _tensors(self.memory))
        self.memory = {name: value.numpy() for name, value in memory.items()}
        return actions.numpy()


def _tensors(arrays):
    return {key: torch.from_numpy(value) for key, value in arrays.items()}
