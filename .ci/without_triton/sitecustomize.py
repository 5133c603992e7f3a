"""With this folder on PYTHONPATH, jaxlib has no Triton, as on Windows."""

import sys

sys.modules["jaxlib.mlir._mlir_libs._triton_ext"] = None
