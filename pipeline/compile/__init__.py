"""Graph → bundle: passes, kernels, code generation and linking. Importing this loads no TVM."""
