"""--dtype int8: which layers round their operands, and to what."""
