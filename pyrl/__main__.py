"""`python -m pyrl`, which is also how torchrun starts it."""

import sys

from pyrl.cli.main import main

sys.exit(main())
