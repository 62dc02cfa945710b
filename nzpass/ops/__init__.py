"""The selection primitives, `torch.ops.nzpass.*`.

Each module holds a primitive's schema, eager implementation, fake rule and derivative.
Exported programs store the schemas of the ops without a leading underscore: they never change.
"""

import importlib
import pkgutil

import torch

for _module in pkgutil.iter_modules(__path__):
    if _module.name != "eager":  # it needs torch's internals, which a stored program must not
        importlib.import_module(f"{__name__}.{_module.name}")

SCAN = torch.ops.nzpass.scan.default
COORDINATES = torch.ops.nzpass.coordinates.default
COMPRESS = torch.ops.nzpass.compress.default
EXPAND = torch.ops.nzpass.expand.default
COORDINATES_STATIC = torch.ops.nzpass.coordinates_static.default
COMPRESS_STATIC = torch.ops.nzpass.compress_static.default
EXPAND_STATIC = torch.ops.nzpass.expand_static.default
SCAN_RUNS = torch.ops.nzpass.scan_runs.default
SORT = torch.ops.nzpass.sort.default
ISIN = torch.ops.nzpass.isin.default
TALLY = torch.ops.nzpass.tally.default
REPEAT = torch.ops.nzpass.repeat.default
HISTOGRAM = torch.ops.nzpass.histogram.default
CHECK = torch.ops.nzpass.check.default

SEGMENT_CUMSUM = torch.ops.nzpass.segment_cumsum.default
GROUPED_MM = torch.ops.nzpass.grouped_mm.default
GROUPED_OUTER = torch.ops.nzpass.grouped_outer.default
FUSED_SCAN = torch.ops.nzpass._fused_scan.default
AFTER = torch.ops.nzpass._after.default
UNPACK = torch.ops.nzpass._unpack.default
EXPAND_IN_PLACE = torch.ops.nzpass._expand_.default
EXPAND_STATIC_IN_PLACE = torch.ops.nzpass._expand_static_.default
REDUCE = torch.ops.nzpass._reduce.default
REDUCE_ALL = torch.ops.nzpass._reduce_all.default
COMPRESS_MAP = torch.ops.nzpass._compress_map.default
MAP = torch.ops.nzpass._map.default
MAP_IN_PLACE = torch.ops.nzpass._map_.default
ORDER = torch.ops.nzpass._order.default
GROUP = torch.ops.nzpass._group.default
SEARCH = torch.ops.nzpass._search.default
SUPPRESS = torch.ops.nzpass._suppress.default
ACCUMULATE = torch.ops.nzpass._accumulate.default
LARGEST = torch.ops.nzpass._largest.default
STORED = torch.ops.nzpass._stored.default
ATTENTION = torch.ops.nzpass._attention.default
BMM = torch.ops.nzpass._bmm.default
SELECT = torch.ops.nzpass._select.default
TRIM = torch.ops.nzpass._trim.default
BROADCAST_INDICES = torch.ops.nzpass._broadcast_indices.default

SCANS = (SCAN, SCAN_RUNS, FUSED_SCAN)  # the ops whose result is a selection
