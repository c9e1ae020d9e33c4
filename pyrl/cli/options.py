"""Flags that several commands share."""

import argparse


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        "--opt",
        nargs="+",
        action="extend",
        default=[],
        metavar="K=V",
        help="override config keys, as in train_cfg.n_steps=2e4; the last of a repeated key wins",
    )
