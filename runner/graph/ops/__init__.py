"""The fused ops, a file each: what it computes, what it costs, and the pattern that it replaces."""
