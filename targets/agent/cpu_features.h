#pragma once

#include <string_view>

namespace edgeship {

// Whether this process may use a CPU feature, named as in /proc/cpuinfo.
bool CpuHas(std::string_view feature);

}  // namespace edgeship
