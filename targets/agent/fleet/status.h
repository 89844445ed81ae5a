// What the device tells edgeship. Each reply is one line of JSON on stdout.
#pragma once

#include "home.h"

namespace edgeship::fleet {

// The state, and beside it what is really so: who answers on the port, and whether the files are whole.
ffi::json::Object Describe(const Home& home);

void Reply(ffi::json::Object reply);
void ReplyError(const std::exception& error);

}  // namespace edgeship::fleet
