"""`python -m stepwell` is the `stepwell` command."""

import sys

from stepwell._cli import main

if __name__ == "__main__":
    sys.exit(main())
