"""Builds ATen graphs, and answers questions about them."""
