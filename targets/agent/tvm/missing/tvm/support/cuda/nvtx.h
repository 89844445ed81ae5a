// The agent does not annotate calls for NVIDIA's profiler.
#pragma once

namespace tvm::support {

struct NVTXScopedRange {
  template <typename Name>
  explicit NVTXScopedRange(const Name&) {}
};

}  // namespace tvm::support
