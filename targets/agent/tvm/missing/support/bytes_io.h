// Streams over bytes in memory.
#pragma once

#include <tvm/support/io.h>

#include <string>
#include <string_view>

namespace tvm::support {

class BytesInStream final : public Stream {
 public:
  using Stream::Read;
  template <typename Bytes>
  explicit BytesInStream(const Bytes& bytes) : rest_(bytes.data(), bytes.size()) {}
  size_t Read(void* data, size_t size) override {
    size = rest_.copy(static_cast<char*>(data), size);
    rest_.remove_prefix(size);
    return size;
  }

 private:
  size_t Write(const void*, size_t) override { return 0; }
  std::string_view rest_;
};

class BytesOutStream final : public Stream {
 public:
  using Stream::Write;
  explicit BytesOutStream(std::string* bytes) : bytes_(bytes) {}
  size_t Write(const void* data, size_t size) override {
    bytes_->append(static_cast<const char*>(data), size);
    return size;
  }

 private:
  size_t Read(void*, size_t) override { return 0; }
  std::string* bytes_;
};

}  // namespace tvm::support
