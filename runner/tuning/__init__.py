"""The autotuner finds a model's hotspots, proposes configs for them, and times each against the default."""
