// The one way to change what a device serves.
//
// A session holds the model's lock, and takes requests as lines of JSON. It ends when its input closes or
// falls silent; an empty line is a heartbeat. A switch that it has not committed ends with it.
#pragma once

#include "system.h"

namespace edgeship::fleet {

[[noreturn]] void RunSession(const fs::path& folder, double silence_seconds, const std::string& who);

}  // namespace edgeship::fleet
