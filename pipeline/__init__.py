"""Compile PyTorch models, prove them on the real devices, and ship them."""
