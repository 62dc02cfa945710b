"""The back ends, which turn the primitives into kernels. Each is one folder: see `interface`."""
