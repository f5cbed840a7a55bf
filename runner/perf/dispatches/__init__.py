"""Where a compiled model's time goes: its dispatches, their costs, and the device's limits."""
