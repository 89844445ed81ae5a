// The protocol's element types, and tensors as JSON arrays.
#pragma once

#include <string>
#include <string_view>

#include "../json.h"
#include "../tensors.h"

namespace edgeship {

struct WireType {
  std::string_view name;      // the signature's, as in "float32"
  std::string_view datatype;  // the protocol's, as in "FP32"
  DLDataType dtype;
  bool (*store)(const ffi::Any& value, void* data, size_t index);  // false if the type cannot hold it
  void (*print)(const Tensor& tensor, std::string& text);
};

const WireType& WireTypeNamed(std::string_view name);

// Null if there is none.
const WireType* WireTypeOfDatatype(std::string_view datatype);

// From a flat array, or one nested as the tensor's shape. Throws InputError.
void FillFromJson(const Tensor& tensor, const WireType& type, const ffi::Any& data, const std::string& input);

}  // namespace edgeship
