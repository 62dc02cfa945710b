import os
from importlib.util import find_spec

import torch

# Triton reads this when it is first imported, which is before any test runs.
# Its interpreter needs NumPy.
if not torch.cuda.is_available() and find_spec("numpy"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
