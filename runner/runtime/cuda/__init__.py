"""Runs a cuda program on the caller's stream as CUDA graphs, whereas IREE's runtime launches every kernel anew."""
