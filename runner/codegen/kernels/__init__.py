"""Code generators: a fused op in, a dispatch out."""
