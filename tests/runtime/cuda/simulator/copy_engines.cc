#include "tests/runtime/cuda/simulator/copy_engines.h"

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <utility>

namespace partita::simulator {
namespace {

constexpr int kSpoiled = 0xFF;  // Not a number, in every type of float.

struct Copy {
  const CUstream_st* stream;
  int64_t number;
  void* target;
  const void* source;
  size_t bytes;
};

std::mutex pinned_mutex;
std::map<uintptr_t, std::pair<size_t, Pinning>> pinned;
thread_local std::list<Copy> under_way;
thread_local int64_t copies_begun = 0;

}  // namespace

void Pin(const void* data, size_t bytes, Pinning pinning) {
  const std::scoped_lock lock(pinned_mutex);
  pinned[reinterpret_cast<uintptr_t>(data)] = {bytes, pinning};
}

void Unpin(const void* data) {
  const std::scoped_lock lock(pinned_mutex);
  pinned.erase(reinterpret_cast<uintptr_t>(data));
}

Pinning PinningOf(const void* address) {
  const std::scoped_lock lock(pinned_mutex);
  const auto place = reinterpret_cast<uintptr_t>(address);
  auto block = pinned.upper_bound(place);
  if (block == pinned.begin()) return Pinning::kNone;
  const auto [bytes, pinning] = (--block)->second;
  return place - block->first < bytes ? pinning : Pinning::kNone;
}

void BeginCopy(const CUstream_st* stream, void* target, const void* source, size_t bytes) {
  std::memset(target, kSpoiled, bytes);
  under_way.push_back({stream, copies_begun++, target, source, bytes});
}

int64_t CopiesBegun() { return copies_begun; }

void FinishCopies(const CUstream_st* stream, int64_t begun) {
  for (auto copy = under_way.begin(); copy != under_way.end();) {
    const bool is_due = copy->stream == stream && copy->number < begun;
    if (is_due) std::memcpy(copy->target, copy->source, copy->bytes);
    copy = is_due ? under_way.erase(copy) : std::next(copy);
  }
}

void FinishAllCopies() {
  while (!under_way.empty()) FinishCopies(under_way.front().stream);
}

}  // namespace partita::simulator
