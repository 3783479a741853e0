"""Put a finished study's results among those that come with fljax: python scripts/ship_results.py DIR

Then `make docs` rewrites the tables from them.
"""

import sys

import fljax
from fljax.files import runs_folder
from fljax.shipped.summaries import ship

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ship(fljax.load(sys.argv[1]), runs_folder() / "shipped")
