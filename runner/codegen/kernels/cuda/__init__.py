"""CUDA kernels, written in Triton and compiled to PTX that goes inside the module. Running needs no Triton."""
