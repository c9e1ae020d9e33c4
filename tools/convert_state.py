"""Converts raw demonstrations, with ManiSkill2-Learn's flags. See also `pyrl demos convert`."""

import sys

from pyrl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["demos", "convert_state", *sys.argv[1:]]))
