"""The operators in PyTorch's own, for what has no kernel: forward mode, higher derivatives and ONNX."""
