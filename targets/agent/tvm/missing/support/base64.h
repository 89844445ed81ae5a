// TVM uses base64 only to put tensors into JSON, which nothing in the agent asks for.
#pragma once

#include <tvm/support/io.h>

#include <stdexcept>

namespace tvm::support {

class AbsentBase64Stream final : public Stream {
 public:
  explicit AbsentBase64Stream(Stream*) { throw std::logic_error("the agent is built without base64"); }
  size_t Read(void*, size_t) override { return 0; }
  size_t Write(const void*, size_t) override { return 0; }
  void InitPosition() {}
  void Finish() {}
};

using Base64InStream = AbsentBase64Stream;
using Base64OutStream = AbsentBase64Stream;

}  // namespace tvm::support
