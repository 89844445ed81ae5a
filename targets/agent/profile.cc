#include "profile.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace edgeship {
namespace {

class Stopwatch {
 public:
  double Milliseconds() const {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

std::vector<double> TimeKernels(Model& model, const NamedTensors& inputs, int64_t calls) {
  const Model::Call call = model.Bind(inputs);
  model.Invoke(call);  // so that bad inputs are refused, and memory is warm
  std::vector<double> samples;
  Stopwatch stopwatch;
  for (int64_t i = 0; i < calls; ++i) {
    model.InvokeWatched(call, [&](bool has_run, const DLTensor& result) {
      if (has_run) {
        samples.push_back(stopwatch.Milliseconds());
        samples.push_back(tvm::ffi::ShapeView(result.shape, result.ndim).Product());
      }
      stopwatch = {};
    });
  }
  return samples;
}

double TimePeak(Model& model) {
  constexpr int kCalls = 20;
  double quickest = INFINITY;
  for (int i = 0; i < kCalls; ++i) {
    const Stopwatch stopwatch;
    model.CallFunction("peak", {});
    quickest = std::min(quickest, stopwatch.Milliseconds());
  }
  return quickest;
}

}  // namespace edgeship
