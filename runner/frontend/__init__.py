"""Where models come from. Naming a source imports no torch; loading it does."""
