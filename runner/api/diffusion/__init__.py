"""Diffusers pipelines, whose text encoders, denoiser and decoder are each compiled as any model is."""
