"""Provides the lock that lets only one thread at a time trace or build a model.

While PyTorch traces, it patches `nn.Module`, its operators' kernels and the model's own parameters for the whole
process. Dynamo holds this lock for the same reason, so sharing it also keeps builds apart from torch.compile.
"""

from torch._dynamo.convert_frame import compile_lock

__all__ = ["compile_lock"]
