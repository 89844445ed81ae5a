// TVM's sources ask for this file by name.
#pragma once

#include <string_view>

namespace tvm::support {

template <typename Text>
bool StartsWith(const Text& text, std::string_view prefix) {
  return std::string_view(text.data(), text.size()).starts_with(prefix);
}

}  // namespace tvm::support
