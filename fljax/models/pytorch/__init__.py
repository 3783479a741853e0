"""A `torch.nn.Module` as a model. PyTorch builds it and lists its operations, and JAX runs them."""
