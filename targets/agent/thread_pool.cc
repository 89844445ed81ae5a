#include "thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "threads.h"

namespace edgeship {
namespace {

// A flag that one thread waits for: by spinning across the gap between two kernels, and then asleep.
class alignas(128) Signal {
 public:
  void Raise() {
    if (state_.exchange(kRaised) == kAsleep) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
  }

  // Lowers the flag. Of the threads that try, one succeeds.
  bool TryTake() {
    int32_t raised = kRaised;
    return state_.load(std::memory_order_relaxed) == kRaised && state_.compare_exchange_strong(raised, kLow);
  }

  void Take() {
    using Clock = std::chrono::steady_clock;
    while (true) {
      for (auto until = Clock::now() + kSpin; Clock::now() < until; std::this_thread::yield()) {
        for (int i = 0; i < 200; ++i) {
          if (TryTake()) return;
          Pause();
        }
      }
      int32_t low = kLow;
      state_.compare_exchange_strong(low, kAsleep);
      syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, kAsleep, nullptr);
    }
  }

 private:
  enum : int32_t { kLow, kRaised, kAsleep };
  static constexpr std::chrono::microseconds kSpin{1000};

  static void Pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

  std::atomic<int32_t> state_ = kLow;
};

struct TaskBarrier {
  std::atomic<uint32_t> arrivals = 0;
};

thread_local bool inside_task = false;

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : ready_(threads) {
    for (int task = 1; task < threads; ++task) {
      StartThread([this, task] {
        while (true) {
          ready_[task].Take();
          Run(task);
        }
      });
    }
  }

  int Launch(FTVMParallelLambda body, void* closure, int tasks) {
    std::lock_guard lock(launch_mutex_);
    const int threads = static_cast<int>(ready_.size());
    if (tasks <= 0 || tasks > threads) tasks = threads;
    TaskBarrier barrier;
    body_ = body;
    closure_ = closure;
    group_ = {&barrier, tasks};
    unfinished_ = tasks;
    // Task i goes to thread i, whose cache holds the same part of the last kernel's output.
    for (int task = 1; task < tasks; ++task) ready_[task].Raise();
    Run(0);
    // A thread that has not even started, as on a busy machine, is not worth waiting for.
    for (int task = tasks - 1; task > 0; --task) {
      if (ready_[task].TryTake()) Run(task);
    }
    finished_.Take();
    if (!failed_.exchange(false)) return 0;
    if (error_) {
      TVMFFIErrorSetRaised(error_);
      TVMFFIObjectDecRef(error_);
    }
    return -1;
  }

 private:
  void Run(int task) {
    inside_task = true;
    // TVM keeps an error with the thread that raised it.
    if (body_(task, &group_, closure_) != 0 && !failed_.exchange(true)) TVMFFIErrorMoveFromRaised(&error_);
    inside_task = false;
    if (--unfinished_ == 0) finished_.Raise();
  }

  std::mutex launch_mutex_;
  std::vector<Signal> ready_;
  Signal finished_;
  FTVMParallelLambda body_ = nullptr;
  void* closure_ = nullptr;
  TVMParallelGroupEnv group_{};
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  TVMFFIObjectHandle error_ = nullptr;
};

ThreadPool* thread_pool = nullptr;  // Lives as long as the process, like its threads.

}  // namespace

void StartThreadPool(int threads) {
  if (threads > 1) thread_pool = new ThreadPool(threads);
}

}  // namespace edgeship

int TVMBackendParallelLaunch(FTVMParallelLambda body, void* closure, int tasks) {
  using namespace edgeship;
  if (thread_pool && !inside_task) return thread_pool->Launch(body, closure, tasks);
  TaskBarrier barrier;
  TVMParallelGroupEnv alone{&barrier, 1};
  return body(0, &alone, closure);
}

int TVMBackendParallelBarrier(int, TVMParallelGroupEnv* group) {
  auto& arrivals = static_cast<edgeship::TaskBarrier*>(group->sync_handle)->arrivals;
  const uint32_t tasks = group->num_task;
  const uint32_t all_here = (arrivals++ / tasks + 1) * tasks;
  while (arrivals < all_here) std::this_thread::yield();
  return 0;
}
