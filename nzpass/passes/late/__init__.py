"""The passes over a forward or backward graph, just before Inductor lowers it."""
