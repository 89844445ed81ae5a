"""CUDA on a real card, in two halves: `build` needs no GPU, and `run` needs only PyTorch and the driver."""
