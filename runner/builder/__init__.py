"""From a source to a verified artifact in the tank."""
