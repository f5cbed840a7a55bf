"""Holds the CUDA kernels. They are written in Triton and embedded as PTX, so running a model needs no Triton."""
