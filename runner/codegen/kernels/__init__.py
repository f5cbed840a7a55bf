"""Holds the code generators. Each turns a fused op into one dispatch, which is IREE's word for a kernel launch."""
