#pragma once

#include <string>

#include "file.h"

namespace edgeship {

// As the manifest spells it: "sha256:…".
std::string FileDigest(const File& file);

}  // namespace edgeship
