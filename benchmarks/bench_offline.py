"""Offline RL: what sampling from a D4RL table of a million transitions costs beside an update."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm, find_algorithm, parse_agent_cfg
from pyrl.config.load import load_config
from pyrl.data.buffer_config import BufferConfig
from pyrl.demos.prepare import spec_from_demos

# The sizes of D4RL's HalfCheetah sets.
ROWS, EPISODE_STEPS, OBS_SIZE, ACTION_SIZE = 10**6, 1000, 17, 6
UPDATES = 40


def run(options: Options) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = _write_table(Path(folder) / "table.hdf5")
        spec, device = spec_from_demos([path]), torch.device(options.device)
        # These have networks of 64 units, so an update is as cheap as it gets.
        for name in ("td3_bc", "iql"):
            written = load_config(f"offline/{name}_pendulum")["agent_cfg"]
            kind = find_algorithm(written)
            cfg = parse_agent_cfg(kind, written, spec)[0]
            algorithm = build_algorithm(kind, cfg, Context(spec, device))
            with closing(
                BufferConfig().open_stream([path], spec, kind.demo_request(cfg), device=device)
            ) as stream:
                measures = {
                    "update": timed(partial(algorithm.run_update, None, stream), UPDATES),
                    # A whole pass, with its shuffle.
                    "sample": timed(partial(stream.sample, cfg.batch_size), ROWS // cfg.batch_size),
                }
                taken = interleave(measures, options.rounds)
            detail = f"{milliseconds(taken['sample'])} / {milliseconds(taken['update'])}"
            label = f"{kind.__name__}: sampling from a million transitions / the update"
            yield Row(label, ratios(taken["sample"], taken["update"]), at_most=0.05, detail=detail)


def _write_table(path: Path) -> Path:
    rng = np.random.default_rng(0)
    shapes = {
        "observations": [OBS_SIZE],
        "next_observations": [OBS_SIZE],
        "actions": [ACTION_SIZE],
        "rewards": [],
    }
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file[name] = rng.random((ROWS, *shape), np.float32)
        file["terminals"] = np.zeros(ROWS, bool)
        file["timeouts"] = np.arange(ROWS) % EPISODE_STEPS == EPISODE_STEPS - 1
    return path
