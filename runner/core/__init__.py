"""The options, targets, recipes, signatures and tensor files that all stages share. None of it imports torch."""
