// The RPC endpoint's queue of bytes. It drains after every packet, so it never has to wrap around.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace tvm::support {

class RingBuffer {
 public:
  size_t bytes_available() const { return end_ - begin_; }

  // Makes room to hold `size` bytes in all.
  void Reserve(size_t size) {
    if (begin_ + size <= capacity_) return;
    size_t held = bytes_available();
    // The slack lets a few small fields follow a large one without another copy.
    capacity_ = size + size / 8 + 4096;
    std::unique_ptr<char[]> larger(new char[capacity_]);
    std::copy_n(data_.get() + begin_, held, larger.get());
    data_ = std::move(larger);
    begin_ = 0;
    end_ = held;
  }

  void Read(void* data, size_t size) {
    if (size > bytes_available()) throw std::out_of_range("an RPC packet is shorter than its contents");
    std::copy_n(data_.get() + begin_, size, static_cast<char*>(data));
    Consume(size);
  }

  void Write(const void* data, size_t size) {
    Reserve(bytes_available() + size);
    std::copy_n(static_cast<const char*>(data), size, data_.get() + end_);
    end_ += size;
  }

  template <typename Send>
  size_t ReadWithCallback(Send send, size_t most) {
    size_t size = send(data_.get() + begin_, std::min(most, bytes_available()));
    Consume(size);
    return size;
  }

  template <typename Receive>
  size_t WriteWithCallback(Receive receive, size_t most) {
    Reserve(bytes_available() + most);
    size_t size = receive(data_.get() + end_, most);
    end_ += size;
    return size;
  }

 private:
  static constexpr size_t kLargestKept = 8 << 20;

  void Consume(size_t size) {
    begin_ += size;
    if (begin_ != end_) return;
    begin_ = end_ = 0;
    if (capacity_ > kLargestKept) {
      data_.reset();
      capacity_ = 0;
    }
  }

  std::unique_ptr<char[]> data_;
  size_t capacity_ = 0;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace tvm::support
