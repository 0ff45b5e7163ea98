"""The package's version, for the modules that stand below its __init__.py."""

import sys

VERSION: str = sys.modules["evoformer"].__version__
