"""The GPU's side of a model: CUDA source from TVM, made into machine code by NVRTC."""
