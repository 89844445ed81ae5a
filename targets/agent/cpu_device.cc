// TVM's CPU device, with large tensors on huge pages and given straight back to the kernel when freed.
#include <sys/mman.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/workspace_pool.h"

namespace edgeship {
namespace {

class CpuDevice final : public tvm::runtime::DeviceAPI {
 public:
  void SetDevice(DLDevice) override {}
  void StreamSync(DLDevice, TVMStreamHandle) override {}
  bool SupportsDevicePointerArithmeticsOnHost() override { return true; }

  void GetAttr(DLDevice, tvm::runtime::DeviceAttrKind kind, tvm::ffi::Any* value) override {
    if (kind == tvm::runtime::kExist) *value = 1;
  }

  void* AllocDataSpace(DLDevice, size_t size, size_t alignment, DLDataType) override {
    if (size >= kSmallestMapping) return Map(size);
    void* data = nullptr;
    if (posix_memalign(&data, alignment, std::max<size_t>(size, 1)) != 0) throw std::bad_alloc();
    return data;
  }

  void FreeDataSpace(DLDevice, void* data) override {
    std::lock_guard lock(mutex_);
    if (auto mapping = mappings_.extract(data)) {
      munmap(data, mapping.mapped());
    } else {
      std::free(data);
    }
  }

  void* AllocWorkspace(DLDevice device, size_t size, DLDataType) override {
    try {
      return Workspaces().AllocWorkspace(device, size);
    } catch (const std::bad_alloc&) {
      return nullptr;  // An exception cannot pass through a kernel, which checks for this instead.
    }
  }

  void FreeWorkspace(DLDevice device, void* data) override { Workspaces().FreeWorkspace(device, data); }

 private:
  static constexpr size_t kSmallestMapping = 256 << 10;
  static constexpr size_t kHugePage = 2 << 20;

  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size, DLDevice,
                      DLDevice, DLDataType, TVMStreamHandle) override {
    std::memcpy(static_cast<char*>(to) + to_offset, static_cast<const char*>(from) + from_offset, size);
  }

  tvm::runtime::WorkspacePool& Workspaces() {
    thread_local tvm::runtime::WorkspacePool pool(kDLCPU, this);
    return pool;
  }

  void* Map(size_t size) {
    if (size > PTRDIFF_MAX) throw std::bad_alloc();
    const size_t page = getpagesize();
    const size_t length = (size + page - 1) / page * page;
    const size_t slack = length >= kHugePage ? kHugePage : 0;
    void* mapped = mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    char* data = static_cast<char*>(mapped);
    if (slack) {
      // Only the start is aligned. The tail stays on small pages, so no memory is wasted.
      size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
      if (head) munmap(mapped, head);
      data += head;
      munmap(data + length, slack - head);
      madvise(data, length, MADV_HUGEPAGE);
    }
    std::lock_guard lock(mutex_);
    mappings_[data] = length;
    return data;
  }

  std::mutex mutex_;
  std::map<void*, size_t> mappings_;
};

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef().def("device_api.cpu", [] {
    static tvm::runtime::DeviceAPI* device = new CpuDevice;
    return static_cast<void*>(device);
  });
}

}  // namespace
}  // namespace edgeship
