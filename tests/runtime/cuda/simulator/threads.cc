#include "tests/runtime/cuda/simulator/threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/simulator/node.h"

namespace partita::simulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
// So few that kernels go round their loops over the grid.
constexpr unsigned kMostBlocks = 3;
constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kCopyBytes = 16;

// swapcontext would make a system call each time, so it only gets a thread onto its stack.
[[gnu::noinline]] void Switch(std::jmp_buf& from, std::jmp_buf& to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

struct Barrier {
  unsigned arrived = 0;
  uint64_t openings = 0;
};

struct Thread {
  std::jmp_buf place;
  std::unique_ptr<std::byte[]> stack;
  bool ended = false;
  const Barrier* waits_at = nullptr;
  uint64_t waits_for = 0;
  std::vector<std::pair<void*, const void*>> copies;  // Under way. Zeros have no source.

  bool CanRun() const { return !ended && (waits_at == nullptr || waits_at->openings >= waits_for); }
};

class Block {
 public:
  void Run(unsigned size, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    size_ = size;
    whole_ = {};
    warps_ = {};
    Start(0);
    Resume(0);
    if (threads_[0].ended) {
      // It met no barrier, so no other thread may, and they need no stacks of their own.
      size_ = 0;
      for (threadIdx.x = 1; threadIdx.x < size; ++threadIdx.x) kernel();
      return;
    }
    for (unsigned t = 1; t < size; ++t) Start(t);
    for (unsigned left = size; left > 0;) {
      // Always the lowest that can, so that warps drift as far apart as barriers allow.
      const auto next = std::find_if(threads_.begin(), threads_.begin() + size,
                                     [](const Thread& thread) { return thread.CanRun(); });
      if (next == threads_.begin() + size) throw std::logic_error(kDiverged);
      const unsigned warp = (next - threads_.begin()) / kWarpSize;
      for (unsigned t = warp * kWarpSize; t < (warp + 1) * kWarpSize; ++t) {
        if (!threads_[t].CanRun()) continue;
        Resume(t);
        if (threads_[t].ended) --left;
      }
    }
  }

  void Sync() { WaitAt(whole_, size_); }

  const std::array<Offer, kWarpSize>& Share(const Offer& offer) {
    const unsigned me = threadIdx.x;
    Barrier& warp = warps_[me / kWarpSize];
    auto& offers = offers_[me / kWarpSize][warp.openings % 2];
    offers[me % kWarpSize] = offer;
    WaitAt(warp, kWarpSize);
    return offers;
  }

  Thread& Running() { return threads_[threadIdx.x]; }

  static Block& Current() {
    thread_local const auto block = std::make_unique<Block>();
    return *block;
  }

 private:
  static constexpr const char* kDiverged = "only some of a block's threads reach a barrier";

  // A thread runs one kernel each time that it is started.
  [[noreturn]] static void Live(ucontext_t* maker, Thread* thread) {
    if (_setjmp(thread->place) == 0) setcontext(maker);
    Block& block = Current();
    while (true) {
      (*block.kernel_)();
      thread->ended = true;
      Switch(thread->place, block.scheduler_);
    }
  }

  static void Make(Thread& thread) {
    thread.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    ucontext_t maker;
    ucontext_t first;
    getcontext(&first);
    first.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
    first.uc_link = nullptr;
    // On 64-bit machines glibc passes whole pointers.
    makecontext(&first, reinterpret_cast<void (*)()>(Live), 2, &maker, &thread);
    swapcontext(&maker, &first);
  }

  void Start(unsigned t) {
    Thread& thread = threads_[t];
    if (!thread.ended) Make(thread);  // It is new, or was left at a barrier.
    thread.ended = false;
    thread.waits_at = nullptr;
  }

  void Resume(unsigned t) {
    threadIdx.x = t;
    Switch(scheduler_, threads_[t].place);
  }

  void WaitAt(Barrier& barrier, unsigned members) {
    if (size_ == 0) throw std::logic_error(kDiverged);
    Thread& thread = threads_[threadIdx.x];
    thread.waits_at = &barrier;
    thread.waits_for = barrier.openings + 1;
    if (++barrier.arrived == members) barrier = {0, thread.waits_for};
    Switch(thread.place, scheduler_);
  }

  const std::function<void()>* kernel_ = nullptr;
  unsigned size_ = 0;
  std::jmp_buf scheduler_;
  std::array<Thread, kMostThreads> threads_;
  Barrier whole_;
  std::array<Barrier, kMostThreads / kWarpSize> warps_;
  // Two in turn, as a thread may offer its next value before the others have taken this one.
  std::array<Offer, kWarpSize> offers_[kMostThreads / kWarpSize][2];
};

}  // namespace

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const unsigned size = config.blockDim.x;
  if (config.gridDim.x == 0 || size == 0 || size > kMostThreads || size % kWarpSize != 0) {
    return cudaErrorInvalidConfiguration;
  }
  if (config.stream == nullptr) return cudaErrorInvalidResourceHandle;
  Enqueue(config.stream, [=, blocks = std::min(config.gridDim.x, kMostBlocks)] {
    gridDim.x = blocks;
    // Last first, as blocks may not count on any order.
    for (unsigned block = blocks; block > 0; --block) {
      blockIdx.x = block - 1;
      Block::Current().Run(size, kernel);
    }
  });
  return cudaSuccess;
}

void SyncBlock() { Block::Current().Sync(); }

const std::array<Offer, kWarpSize>& ShareWithWarp(const Offer& offer) {
  return Block::Current().Share(offer);
}

void StartCopy(void* shared, const void* global, bool wanted) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % kCopyBytes) {
    throw std::logic_error("an asynchronous copy is not aligned");
  }
  std::memset(shared, 0xff, kCopyBytes);
  Block::Current().Running().copies.emplace_back(shared, wanted ? global : nullptr);
}

void AwaitCopies() {
  constexpr std::array<std::byte, kCopyBytes> kZeros = {};
  for (const auto& [target, source] : std::exchange(Block::Current().Running().copies, {})) {
    std::memcpy(target, source == nullptr ? kZeros.data() : source, kCopyBytes);
  }
}

}  // namespace partita::simulator
