#include "runtime/cpu/parallel.h"

#ifdef PARTITA_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#endif

#include "graph/arithmetic.h"

namespace partita::cpu {
namespace {

// Waking a thread costs about as much as a pass over this many elements.
constexpr double kLeastCostOfWorker = 16384;
// Shares of single elements are whole cache lines and vectors.
constexpr int64_t kElementGrain = 64;

#ifdef PARTITA_THREAD_SANITIZER
void Precede(void* point) { __tsan_release(point); }
void Follow(void* point) { __tsan_acquire(point); }
#else
void Precede(void*) {}
void Follow(void*) {}
#endif

}  // namespace

Parallel::Parallel(int threads, int64_t items, int64_t cost) : threads_(threads), items_(items) {
  const double worthwhile = static_cast<double>(items) * cost / kLeastCostOfWorker;
  const auto most_workers = static_cast<int64_t>(std::clamp<double>(worthwhile, 1, threads));
  share_ = std::max<int64_t>(CeilDiv(items, most_workers), 1);
  if (cost < kElementGrain) share_ = RoundUp(share_, kElementGrain);
  workers_ = static_cast<int>(CeilDiv(items, share_));
}

// ThreadSanitizer cannot see libgomp's barriers, so it is told of them, and kept out of the code
// that the compiler makes to pass them.
__attribute__((no_sanitize_thread)) void Parallel::Launch(void (*call)(const void* body,
                                                                       int worker),
                                                          const void* body) const {
  if (workers_ == 1) call(body, 0);
  if (workers_ <= 1) return;
  char begun = 0, ended = 0;
  Precede(&begun);
  // The team keeps its size even if some have no work: libgomp ends the threads that a smaller
  // team leaves out, and would have to start them again.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
  for (int worker = 0; worker < workers_; ++worker) {
    Follow(&begun);
    call(body, worker);
    Precede(&ended);
  }
  Follow(&ended);
}

}  // namespace partita::cpu
