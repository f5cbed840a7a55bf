"""The devices that a model can be compiled for."""
