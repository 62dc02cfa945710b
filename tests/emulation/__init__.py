"""A CUDA device on the host: see `gpu`."""
