"""Data-dependent operations on DTensors, written with local operations and collectives.

These functions stand in Dynamo's graph. AOTAutograd traces through them, so their local work
reaches the selection passes like any other; they also run eagerly.
"""
