// What a version must show on a device before the device switches to it.
#pragma once

#include "../json.h"

namespace edgeship::fleet {

// Each output's result, the latency where the bundle has a budget, and the memory that it all took.
ffi::json::Object RunGate(const std::string& bundle, int threads);

}  // namespace edgeship::fleet
