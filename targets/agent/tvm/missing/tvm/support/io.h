// The byte stream through which TVM reads executables and speaks RPC.
#pragma once

#include <bit>
#include <cstddef>

static_assert(std::endian::native == std::endian::little, "TVM's formats are little-endian");

namespace tvm::support {

template <typename T>
struct Serializer;

class Stream {
 public:
  virtual ~Stream() = default;
  virtual size_t Read(void* data, size_t size) = 0;
  virtual size_t Write(const void* data, size_t size) = 0;

  template <typename T>
  bool Read(T* value) {
    return Serializer<T>::Read(this, value);
  }
  template <typename T>
  void Write(const T& value) {
    Serializer<T>::Write(this, value);
  }
  template <typename T>
  bool ReadArray(T* values, size_t count) {
    return Read(static_cast<void*>(values), count * sizeof(T)) == count * sizeof(T);
  }
  template <typename T>
  void WriteArray(const T* values, size_t count) {
    Write(static_cast<const void*>(values), count * sizeof(T));
  }
};

}  // namespace tvm::support

#include "serializer.h"
