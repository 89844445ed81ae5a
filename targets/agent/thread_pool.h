// The threads behind TVMBackendParallelLaunch. TVM's own pool pins threads, takes half of an x86 machine's
// cores and ignores a container's quota.
#pragma once

namespace edgeship {

// Call once, before any kernel runs. The thread that calls a kernel counts as one of `threads`.
void StartThreadPool(int threads);

}  // namespace edgeship
