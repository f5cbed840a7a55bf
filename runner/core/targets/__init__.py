"""Describes the devices that a model can be compiled for."""
