"""torch.compile(model, backend="tankrun")"""
