"""Copies a demonstration file with its episodes in random order."""

import sys

from pyrl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["demos", "shuffle_demo", *sys.argv[1:]]))
