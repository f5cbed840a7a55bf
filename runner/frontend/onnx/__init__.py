"""ONNX models: translated into PyTorch ops, and proved against ONNX Runtime."""
