"""Install the real GPU compilers, apart from the course. They need Linux, but no GPU."""

import argparse
import sys

from pallas_lab.compilers.install import install_compilers, make_environment

parser = argparse.ArgumentParser("python -m pallas_lab.compilers", description=__doc__)
parser.add_argument(
    "--for-tests", action="store_true", help="on Python 3.11 too, where only tests/cards uses them"
)
try:
    make_environment() if parser.parse_args().for_tests else install_compilers()
except RuntimeError as error:
    sys.exit(str(error))
