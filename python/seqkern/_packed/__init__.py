"""Packed sequences, for the modules that follow other libraries' conventions on PyTorch tensors."""
