"""tools/permute_rgbd_agent_weights.py: a copy of an RGB-D checkpoint for the other order of its cameras."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pyrl.cli.main import run_handler
from pyrl.cli.options import add_force
from pyrl.utils.files import atomic_path, guarded_output


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Swap the two cameras in the IMPALA stem of a checkpoint.")
    parser.set_defaults(handler=_permute)
    parser.add_argument("--model", type=Path, required=True, help="the copy is NAME_permuted_visual.pth")
    add_force(parser)
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    return run_handler(parser.parse_args(argv))


def _permute(args: argparse.Namespace) -> None:
    import torch

    from pyrl.compat.camera_swap import with_cameras_swapped
    from pyrl.engine.checkpoint import read_tensors

    swapped = with_cameras_swapped(read_tensors(args.model), str(args.model))
    output = args.model.with_name(f"{args.model.stem}_permuted_visual.pth")
    with (
        guarded_output(output, [".pth"], inputs=[args.model], settings="permute", force=args.force),
        atomic_path(output) as partial,
        partial.open("wb") as file,
    ):
        torch.save(swapped, file)
    print(f"Wrote {output}.")
