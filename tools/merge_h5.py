"""Joins converted demonstration files, with ManiSkill2-Learn's flags. See also `pyrl demos merge`."""

import sys

from pyrl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["demos", "merge_h5", *sys.argv[1:]]))
