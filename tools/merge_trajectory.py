"""Joins raw recordings, with ManiSkill2-Learn's flags. See also `pyrl demos merge`."""

import sys

from pyrl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["demos", "merge_trajectory", *sys.argv[1:]]))
