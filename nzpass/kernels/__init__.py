"""The kernels' sources, and the code that specialises them."""
