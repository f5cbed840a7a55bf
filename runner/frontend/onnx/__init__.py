"""Translates ONNX models into PyTorch ops, and verifies them against ONNX Runtime."""
