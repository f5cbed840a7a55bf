"""Runs a cuda program's commands on the caller's stream, as CUDA graphs. IREE's runtime launches each one anew."""
