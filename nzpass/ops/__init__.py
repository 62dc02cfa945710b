"""The selection primitives, `torch.ops.nzpass.*`.

Each module holds a primitive's schema, eager implementation, fake rule and derivative.
Exported programs store the schemas of the ops without a leading underscore: they never change.
"""

import torch

from nzpass.ops import coordinates as _coordinates  # noqa: F401
from nzpass.ops import indices as _indices  # noqa: F401
from nzpass.ops import move as _move  # noqa: F401
from nzpass.ops import scanning as _scanning  # noqa: F401
from nzpass.ops import single_pass as _single_pass  # noqa: F401

SCAN = torch.ops.nzpass.scan.default
COORDINATES = torch.ops.nzpass.coordinates.default
COMPRESS = torch.ops.nzpass.compress.default
EXPAND = torch.ops.nzpass.expand.default

FUSED_SCAN = torch.ops.nzpass._fused_scan.default
UNPACK = torch.ops.nzpass._unpack.default
SELECT = torch.ops.nzpass._select.default
TRIM = torch.ops.nzpass._trim.default
BROADCAST_INDICES = torch.ops.nzpass._broadcast_indices.default
