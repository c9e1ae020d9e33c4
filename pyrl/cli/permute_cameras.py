"""tools/permute_rgbd_agent_weights.py: a copy of an RGB-D checkpoint for the other order of its cameras."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pyrl.cli.main import run_handler
from pyrl.errors import InputError
from pyrl.files import atomic_path, check_writable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Swap the two cameras in the IMPALA stem of a checkpoint.")
    parser.set_defaults(handler=_permute)
    parser.add_argument("--model", type=Path, required=True, help="the copy is NAME_permuted_visual.pth")
    parser.add_argument("--force", action="store_true", help="replace an earlier copy")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    return run_handler(parser.parse_args(argv))


def _permute(args: argparse.Namespace) -> None:
    import torch

    from pyrl.engine.checkpoints import read_tensors
    from pyrl.networks.camera_swap import with_cameras_swapped

    swapped = with_cameras_swapped(read_tensors(args.model), str(args.model))
    output = args.model.with_name(f"{args.model.stem}_permuted_visual.pth")
    if output.exists() and not args.force:
        raise InputError(f"{output} exists. Add --force to replace it.")
    check_writable(output)
    with atomic_path(output) as partial, partial.open("wb") as file:
        torch.save(swapped, file)
    print(f"Wrote {output}.")
