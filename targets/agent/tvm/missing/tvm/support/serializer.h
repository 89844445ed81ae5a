// Plain values are stored as they lie in memory; a sequence is a 64-bit count and then its elements.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "io.h"

namespace tvm::support {

template <typename T>
struct Serializer {
  static_assert(std::is_trivially_copyable_v<T>);
  static void Write(Stream* stream, const T& value) { stream->WriteArray(&value, 1); }
  static bool Read(Stream* stream, T* value) { return stream->ReadArray(value, 1); }
};

template <typename Sequence, typename Element>
struct SequenceSerializer {
  static void Write(Stream* stream, const Sequence& sequence) {
    stream->Write<uint64_t>(sequence.size());
    for (const Element& element : sequence) stream->Write(element);
  }
  static bool Read(Stream* stream, Sequence* sequence) {
    uint64_t count = 0;
    if (!stream->Read(&count)) return false;
    sequence->clear();
    for (; count > 0; --count) {
      Element element{};
      if (!stream->Read(&element)) return false;
      sequence->push_back(std::move(element));
    }
    return true;
  }
};

template <>
struct Serializer<std::string> : SequenceSerializer<std::string, char> {};
template <typename T>
struct Serializer<std::vector<T>> : SequenceSerializer<std::vector<T>, T> {};
template <typename T>
struct Serializer<ffi::Array<T>> : SequenceSerializer<ffi::Array<T>, T> {};

template <>
struct Serializer<ffi::String> {
  static void Write(Stream* stream, const ffi::String& text) { stream->Write(std::string(text)); }
  static bool Read(Stream* stream, ffi::String* text) {
    std::string read;
    if (!stream->Read(&read)) return false;
    *text = std::move(read);
    return true;
  }
};

}  // namespace tvm::support
