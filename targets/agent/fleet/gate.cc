#include "gate.h"

#include <algorithm>
#include <cmath>

#include "../check.h"
#include "../profile.h"
#include "../safetensors.h"
#include "../thread_pool.h"
#include "../threads.h"
#include "system.h"

namespace edgeship::fleet {
namespace {

// On the first case, as validation times it.
double MedianMs(Model& model) {
  constexpr int kWarmUp = 10, kCalls = 200, kSeconds = 2;
  const Manifest& manifest = model.manifest();
  File file(manifest.VerifiedPath(manifest.cases.front().file));
  auto samples = TimeCalls(model, SafetensorsReader(file).ReadAll("input/"), kWarmUp, kCalls, kSeconds);
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// Not getrusage, which counts the memory of whatever started this program.
ffi::Any PeakMemory() {
  const std::string status = ReadText("/proc/self/status").value_or("");
  const size_t at = status.find("VmHWM:");
  return at == std::string::npos ? ffi::Any() : ffi::Any(int64_t{std::stoll(status.substr(at + 6))} * 1024);
}

}  // namespace

ffi::json::Object RunGate(const std::string& bundle, int threads) {
  Manifest manifest = Manifest::Read(bundle);
  manifest.VerifiedPath("agent");
  StartThreadPool(threads ? threads : manifest.threads.value_or(UsableCores()));
  Model& model = *new Model(std::move(manifest));  // the process ends with it

  ffi::json::Array outputs;
  for (const OutputResult& result : CheckCases(model)) {
    outputs.push_back(ffi::json::Object{
        {"name", result.name},
        {"passed", !result.failure},
        {"max_abs_error", std::isfinite(result.max_abs_error) ? ffi::Any(result.max_abs_error) : ffi::Any()},
        {"failure", result.failure ? ffi::Any(*result.failure) : ffi::Any()}});
  }
  const auto budget = Json::Parse(*ReadText(bundle + "/manifest.json"))["max_latency_ms"].If<double>();
  return {{"outputs", outputs},
          {"cases", static_cast<int64_t>(model.manifest().cases.size())},
          {"p50_ms", budget ? ffi::Any(MedianMs(model)) : ffi::Any()},
          {"max_latency_ms", budget ? ffi::Any(*budget) : ffi::Any()},
          {"peak_memory", PeakMemory()}};
}

}  // namespace edgeship::fleet
