// TVM's CUDA device, on the driver alone.
#pragma once

#include <cstdint>

namespace edgeship::cuda {

// How many blocks of the GPU's memory have been freed. While it stays the same, old addresses are good.
uint64_t BlocksFreed();

}  // namespace edgeship::cuda
