// What the model asks of a GPU. Only the agents of CUDA targets, built with cuda/, have one.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "manifest.h"

namespace edgeship {

class Gpu {
 public:
  virtual ~Gpu() = default;

  // Copies the inputs to the GPU. The copies last until the next call of this.
  virtual std::vector<Tensor> Stage(const std::vector<Tensor>& inputs) = 0;

  // Does what `run_main` does on the staged inputs, and waits. The outputs last until the next call.
  virtual std::vector<Tensor> Run(const std::function<std::vector<Tensor>()>& run_main) = 0;
};

// Checks the driver and the card, and loads the model's kernels.
std::unique_ptr<Gpu> OpenGpu(const Manifest& manifest);

}  // namespace edgeship
