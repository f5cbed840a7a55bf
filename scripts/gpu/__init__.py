"""The parts of scripts/test-gpu."""
