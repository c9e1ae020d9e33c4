"""Compares pyrl's readers and exports with the official lerobot and tensorflow-datasets loaders.

    python -m tools.check_official_loaders --lerobot ENV/bin/python --tfds ENV/bin/python [SRC ...]

Each SRC, which is anything that pyrl reads, is exported too. One that is RLDS is also read by both sides.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.readers import open_data_set
from pyrl.data.data_sets.selection import Selected
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.search import find_files
from pyrl.demos.export import EXPORTERS, export_data_set
from pyrl.demos.importing import open_source
from tests.data.data_set_samples import write_lerobot, write_varied

# The mean difference of a picture's pixels, in levels of 255: of a video from its source, and between two
# decoders. TensorFlow decodes JPEG with a fast, inexact transform, and Pillow with the exact one.
COMPRESSION, DECODING = 4.0, 3.0
NAMES = {
    "lerobot": dict(actions="action", rewards="next.reward", dones="next.done", success="next.success"),
    "rlds": dict(actions="action", rewards="reward", dones="terminated", success="success"),
}


def expected(selected: Selected, kind: str, is_export: bool) -> dict[str, np.ndarray]:
    """What pyrl reads, under the names that the official loader is to give it."""
    exporter, rows = EXPORTERS[kind](selected, "set", 1), []
    prefix = "observation/" * (kind == "rlds")
    for index in range(selected.count):
        episode, step = selected.open(index), 0
        for piece in episode.pieces:
            steps = range(step, step := step + len(piece["actions"]))
            texts = [
                {0: "", **episode.instructions}[max(k for k in (0, *episode.instructions) if k <= t)]
                for t in steps
            ]
            obs = {k: v for k, v in piece.items() if k.startswith("obs/")}
            obs = exporter.renamed(obs) if is_export else {key[4:]: values for key, values in obs.items()}
            row = {prefix + name: values for name, values in obs.items()}
            row |= {theirs: piece[ours] for ours, theirs in NAMES[kind].items() if ours in piece}
            if not is_export:
                row.pop("terminated", None)
            row["task" if kind == "lerobot" else "language_instruction"] = np.array(texts)
            rows.append(row | {"episode_index": np.full(len(steps), index)})
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}


def compare(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], tolerance: float) -> tuple[bool, str]:
    if "is_last" in theirs:
        theirs = {key: values[~theirs["is_last"]] for key, values in theirs.items()}
    wrong, worst = [], 0.0
    for key, values in ours.items():
        other = theirs[key].reshape(values.shape) if theirs[key].size == values.size else None
        if other is not None and values.dtype == np.uint8 and values.ndim == 4:
            worst = max(worst, np.abs(values.astype(np.int16) - other).mean((1, 2, 3)).max())
            wrong += [key] * bool(worst > tolerance)
        elif other is None or not np.array_equal(
            values, other.astype(values.dtype) if values.dtype.kind == "f" else other
        ):
            wrong.append(key)
    if "stats/action/mean" in theirs:
        numbers = ours["action"].astype(np.float64)
        close = (
            np.allclose(theirs[f"stats/action/{n}"], getattr(numbers, n)(0), atol=1e-5)
            for n in ("mean", "std")
        )
        wrong += ["statistics"] * (not all(close))
    size = f"{ours['episode_index'][-1] + 1} episodes, {len(ours['action']):,} steps, {len(ours)} columns"
    verdict = f"DIFFERENT: {', '.join(wrong)}" if wrong else "equal"
    return not wrong, f"{verdict} ({size}; the worst picture differs by {worst:.2f} of 255)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", metavar="SRC")
    parser.add_argument("--lerobot", required=True, help="a Python that has lerobot")
    parser.add_argument("--tfds", required=True, help="a Python that has tensorflow-datasets and tensorflow")
    parser.add_argument("--num", type=int, default=25, help="episodes of each SRC (default: 25)")
    args, all_equal = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [
            write_varied(folder / "varied.h5"),
            *(find_files(args.sources, "SRC") if args.sources else ()),
        ]
        sources = [open_source(path, Selection(num=args.num)) for path in paths]
        for kind, python in {"lerobot": args.lerobot, "rlds": args.tfds}.items():
            # What it is, the job, its folder, and the source if it is an export.
            checks = [("a set that it wrote", "write", folder / f"theirs-{kind}", None)]
            if kind == "lerobot":
                checks.append(
                    ("version 3 by the description", "read", write_lerobot(folder / "described"), None)
                )
            for number, source in enumerate(sources):
                export_data_set(source, output := folder / f"{kind}-{number}", kind)
                checks.append((f"the export of {source.path.name}", "read", output, source))
                if kind == "rlds" and source.source.layout is Layout.RLDS:
                    checks.append((str(source.path), "read", source.path, None))
            jobs = [
                (f"{job}_{kind}", path, folder / f"{n}.npz") for n, (_, job, path, _) in enumerate(checks)
            ]
            command = [
                python,
                Path(__file__).with_name("official_loaders.py"),
                *(x for job in jobs for x in job),
            ]
            subprocess.run(command, check=True, env={**os.environ, "HF_HOME": str(folder / "hf")})
            for number, (label, _, path, source) in enumerate(checks):
                read = source or open_data_set(find_files(str(path), "SRC")[0], Selection())
                tolerance = 0 if kind == "rlds" and source else COMPRESSION if source else DECODING
                with np.load(folder / f"{number}.npz") as theirs:
                    is_equal, text = compare(
                        expected(read, kind, source is not None), dict(theirs), tolerance
                    )
                all_equal &= is_equal
                print(f"{kind}, {label}: {text}", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
