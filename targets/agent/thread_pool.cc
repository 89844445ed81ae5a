#include "thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "threads.h"

namespace edgeship {
namespace {

// A flag that one thread waits for: by spinning across the gap between two kernels, and then asleep.
class Signal {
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

// Every parallel loop has this many turns: `SLICES` in compile/tir/control.py.
constexpr int kSlices = 256;

// Neighbouring slices. TVM can only run "part i of n", so `count` is a power of two that divides `first`.
struct Part {
  int first, count;
};

// The slices that are left of one thread's share. Parts shrink with it, so that the threads finish together.
class Share {
 public:
  enum End { kFront, kBack };

  void Set(int first, int end) { left_ = Range{static_cast<uint16_t>(first), static_cast<uint16_t>(end)}; }

  std::optional<Part> Take(End from) {
    for (Range left = left_; left.first < left.end;) {
      const unsigned edge = from == kFront ? left.first : left.end;
      const unsigned quarter = std::max((left.end - left.first) / 4, 1);
      const int count = 1 << std::countr_zero(edge | std::bit_floor(quarter));
      Range rest = left;
      if (from == kFront) rest.first += count;
      if (from == kBack) rest.end -= count;
      if (left_.compare_exchange_weak(left, rest)) return Part{from == kFront ? left.first : rest.end, count};
    }
    return std::nullopt;
  }

 private:
  struct alignas(4) Range {
    uint16_t first, end;
  };

  std::atomic<Range> left_{};
};

thread_local bool inside_task = false;

int RunPart(FTVMParallelLambda body, void* closure, Part part) {
  TVMParallelGroupEnv parts{nullptr, kSlices / part.count};
  return body(part.first / part.count, &parts, closure);
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : seats_(threads) {
    for (int thread = 1; thread < threads; ++thread) {
      StartThread([this, thread] {
        while (true) {
          seats_[thread].ready.Take();
          Work(thread);
          Leave();
        }
      });
    }
  }

  int Launch(FTVMParallelLambda body, void* closure) {
    std::lock_guard lock(launch_mutex_);
    const int threads = static_cast<int>(seats_.size());
    body_ = body;
    closure_ = closure;
    working_ = threads;
    // Share i goes to thread i, whose cache holds the same part of the last kernel's output.
    for (int thread = 0; thread < threads; ++thread) {
      seats_[thread].share.Set(thread * kSlices / threads, (thread + 1) * kSlices / threads);
      if (thread > 0) seats_[thread].ready.Raise();
    }
    Work(0);
    // A thread that has not even started, as on a busy machine, is not worth waiting for.
    for (int thread = 1; thread < threads; ++thread) {
      if (seats_[thread].ready.TryTake()) Leave();
    }
    Leave();
    finished_.Take();
    if (!failed_.exchange(false)) return 0;
    if (error_) {
      TVMFFIErrorSetRaised(error_);
      TVMFFIObjectDecRef(error_);
    }
    return -1;
  }

 private:
  struct alignas(128) Seat {
    Signal ready;
    Share share;
  };

  // Cores differ in speed, by design or by their other load. So a thread that has done its own share
  // helps with the others', from the end that their owners would reach last.
  void Work(int thread) {
    inside_task = true;
    for (size_t step = 0; step < seats_.size(); ++step) {
      Share& share = seats_[(thread + step) % seats_.size()].share;
      while (auto part = share.Take(step == 0 ? Share::kFront : Share::kBack)) {
        const bool has_failed = RunPart(body_, closure_, *part) != 0;
        // TVM keeps an error with the thread that raised it.
        if (has_failed && !failed_.exchange(true)) TVMFFIErrorMoveFromRaised(&error_);
      }
    }
    inside_task = false;
  }

  void Leave() {
    if (--working_ == 0) finished_.Raise();
  }

  std::mutex launch_mutex_;
  std::vector<Seat> seats_;
  FTVMParallelLambda body_ = nullptr;
  void* closure_ = nullptr;
  std::atomic<bool> failed_ = false;
  TVMFFIObjectHandle error_ = nullptr;
  alignas(128) Signal finished_;
  std::atomic<int> working_ = 0;
};

ThreadPool* thread_pool = nullptr;  // Lives as long as the process, like its threads.

}  // namespace

void StartThreadPool(int threads) {
  if (threads > 1) thread_pool = new ThreadPool(threads);
}

}  // namespace edgeship

int TVMBackendParallelLaunch(FTVMParallelLambda body, void* closure, int) {
  using namespace edgeship;
  if (thread_pool && !inside_task) return thread_pool->Launch(body, closure);
  return RunPart(body, closure, {0, kSlices});
}

// TVM's runtime names it, but parts run one after another and cannot wait for each other. No kernel asks.
int TVMBackendParallelBarrier(int, TVMParallelGroupEnv*) { std::abort(); }
