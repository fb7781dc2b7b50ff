"""Random whole programs in plain functions, run on stock and under the patch.

`python -m tests.fuzz.whole COUNT [FIRST_SEED]` runs them until COUNT have been compared. For each that differs, it
prints a short script that shows the difference.
"""

import os
import sys

from tests.fuzz.programs import main
from tests.fuzz.whole.search import compare

if __name__ == "__main__":
    os.environ.setdefault("EDGEFUSE_BACKEND", "cpu")  # which also turns the size rule off
    sys.exit(main(*map(int, sys.argv[1:]), compare=compare))
