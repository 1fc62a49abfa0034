"""`python -m tfagents_lite` is the `tfagents-lite` command."""

import sys

from tfagents_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
