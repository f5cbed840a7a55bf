"""The table of flags, the parsers of their values, and the rules for combining them."""
