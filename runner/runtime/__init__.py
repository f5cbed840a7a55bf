"""Loading an artifact and calling it. Nothing here imports torch or the compiler."""
