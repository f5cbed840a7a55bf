"""Reading, editing and running FX graphs of ATen ops."""
