"""Put a finished study's results among those that come with fljax. Then `make docs` rewrites the tables from them."""

import argparse

import fljax
from fljax.files import runs_folder
from fljax.shipped.summaries import ship

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the study's result folder")
    parser.add_argument("--keep-others", action="store_true", help="keep the shipped rows of the rules that it lacks")
    asked = parser.parse_args()
    ship(fljax.load(asked.folder), runs_folder() / "shipped", asked.keep_others)
