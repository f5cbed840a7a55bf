"""Defines the fused ops. Each file says what an op computes, what it costs, and which pattern it replaces."""
