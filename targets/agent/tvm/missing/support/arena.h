// Memory that lives for one RPC packet.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace tvm::support {

class Arena {
 public:
  template <typename T>
  T* allocate_(size_t count = 1) {
    blocks_.emplace_back(new std::byte[count * sizeof(T)]);
    return reinterpret_cast<T*>(blocks_.back().get());
  }
  void RecycleAll() { blocks_.clear(); }

 private:
  std::vector<std::unique_ptr<std::byte[]>> blocks_;
};

}  // namespace tvm::support
