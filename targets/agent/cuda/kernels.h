// The model's kernels: loading them, and launching them for the compiled host code.
#pragma once

#include <functional>
#include <memory>

#include "../manifest.h"
#include "driver.h"

namespace edgeship::cuda {

// Throws if the card is too old for them, or has too little memory for the weights.
void LoadKernels(const Manifest& manifest);

// A CUDA graph that is ready to launch.
using Graph = std::shared_ptr<void>;

// The graph of the kernels that `work` launches. None of them runs.
Graph RecordKernels(const std::function<void()>& work);

}  // namespace edgeship::cuda
