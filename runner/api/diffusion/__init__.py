"""Compiles the text encoders, denoiser and decoder of a diffusers pipeline, each as a model of its own."""
