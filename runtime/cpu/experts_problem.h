#pragma once

// What the kernels of routed experts share. Private operands hold their rows sorted by expert, and
// then by choice. All arithmetic is in float32, and no sum's order depends on how tasks are cut, so
// the thread count changes no bit.

#include <atomic>
#include <cstdint>

#include "ops_info/experts_description.h"
#include "runtime/cpu/make_kernel.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/floats.h"

namespace partita::cpu {

struct RowsByExpert {
  int64_t CountOf(int64_t expert) const { return starts[expert + 1] - starts[expert]; }

  const int64_t* starts;   // Each expert's first row, and then the total.
  const int64_t* choices;  // Each row's place in the ids.
  int64_t total;
};

// The workspace has the shared slots, and then each worker's own.
class ExpertsProblem : public Kernel, protected ExpertsDescription {
 public:
  int64_t WorkspaceBytes() const final { return shared_.bytes() + workers() * own_.bytes(); }

 protected:
  ExpertsProblem(const Call& call, int threads);

  int workers() const { return parallel_.workers(); }
  RowsByExpert Sort(const void* ids, void* workspace) const;
  // The token of a row, in an operand that has one for each.
  simd::ConstFloats TokenOf(const void* operand, const RowsByExpert& rows, int64_t row) const {
    return simd::ConstFloats{operand, dtype} + rows.choices[row] / choices * width;
  }
  // The tasks into which an expert should be cut, so that the workers end together.
  int64_t TasksWanted(const RowsByExpert& rows, int64_t expert) const;

  // Calls `body(worker, its own workspace)` on each worker.
  template <typename Body>
  void ForWorkers(void* workspace, const Body& body) const {
    parallel_.ForShares([&](int64_t, int worker) {
      body(worker, own_.OfWorker(Slot<std::byte>{shared_.bytes()}.In(workspace), worker));
    });
  }

  // Calls `body(expert, task, own workspace)` for the `count(expert)` tasks of each expert, on
  // whichever worker is free.
  template <typename Count, typename Body>
  void ForTasks(void* workspace, const Count& count, const Body& body) const {
    std::atomic<int64_t> next = 0;
    ForWorkers(workspace, [&](int, void* mine) {
      int64_t task = next++;
      for (int64_t expert = 0, first = 0; expert < held; ++expert) {
        const int64_t end = first + count(expert);
        for (; task < end; task = next++) body(expert, task - first, mine);
        first = end;
      }
    });
  }

  const ExpertsPlace place_;
  WorkspaceLayout shared_, own_;

 private:
  const Parallel parallel_;
  const Slot<int64_t> starts_, choices_;
};

}  // namespace partita::cpu
