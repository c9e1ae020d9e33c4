"""Copies an RGB-D checkpoint with its two cameras swapped."""

import sys
from pathlib import Path

# The checkout's own code, whether or not pyrl is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from pyrl.cli.permute_cameras import main

if __name__ == "__main__":
    sys.exit(main())
