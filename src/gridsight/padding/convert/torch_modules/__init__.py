"""Folding and unfolding in PyTorch modules, through torch.fx. Nothing here imports onnx."""
