#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace partita::cpu {

// Shares out independent items of work among threads. Small work stays on the calling thread.
class Parallel {
 public:
  // `cost` is an item's work, in elements that a vectorised loop would pass over in that time.
  Parallel(int threads, int64_t items, int64_t cost);

  // How many threads get any work, and so need a workspace.
  int workers() const { return workers_; }

  // Calls `body(begin, end)` for each worker's even share of the items.
  template <typename Body>
  void ForRanges(const Body& body) const {
    ForWorkers([&](int worker) { body(Boundary(worker), Boundary(worker + 1)); });
  }

  // Calls `body(item)` for each item, in even shares.
  template <typename Body>
  void ForEach(const Body& body) const {
    ForRanges([&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) body(item);
    });
  }

  // Calls `body(item, worker)` for each item, in even shares. A thread then meets the same part of
  // a tensor in one kernel as in the next, and finds it in its own cache.
  template <typename Body>
  void ForShares(const Body& body) const {
    ForWorkers([&](int worker) {
      for (int64_t item = Boundary(worker); item < Boundary(worker + 1); ++item) body(item, worker);
    });
  }

  // Calls `body(item, worker)` for each item, on whichever worker is free. For large items.
  template <typename Body>
  void ForTasks(const Body& body) const {
    std::atomic<int64_t> next = 0;
    ForWorkers([&](int worker) {
      for (int64_t item = next++; item < items_; item = next++) body(item, worker);
    });
  }

 private:
  template <typename Body>
  void ForWorkers(const Body& body) const {
    Launch([](const void* erased, int worker) { (*static_cast<const Body*>(erased))(worker); },
           &body);
  }
  void Launch(void (*call)(const void* body, int worker), const void* body) const;
  int64_t Boundary(int worker) const { return std::min(items_, worker * share_); }

  int threads_;
  int64_t items_;
  int64_t share_;
  int workers_;
};

}  // namespace partita::cpu
