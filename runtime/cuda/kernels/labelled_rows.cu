#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/labelled_rows.h"

namespace partita::cuda {
namespace {

// One block does it all. Each thread has a run of rows, and counts its labels before it lists them.
struct ListLabelledRows {
  int64_t rows;
  int64_t places;
  int64_t ignored;
  const int64_t* labels;
  int64_t* list;
  int64_t* place_of_row;
  int64_t* count;

  __device__ void operator()(int64_t) const {
    __shared__ int64_t counts[kBlockSize];
    const int thread = threadIdx.x;
    const int64_t run = (rows + kBlockSize - 1) / kBlockSize;
    const int64_t begin = thread * run;
    const int64_t end = scalar::Min(begin + run, rows);
    int64_t own = 0;
    for (int64_t row = begin; row < end; ++row) own += labels[row] != ignored;
    counts[thread] = own;
    __syncthreads();

    int64_t next = 0;
    int64_t total = 0;
    for (int other = 0; other < kBlockSize; ++other) {
      if (other == thread) next = total;
      total += counts[other];
    }
    for (int64_t row = begin; row < end; ++row) {
      const bool has_label = labels[row] != ignored;
      place_of_row[row] = has_label ? next : places;
      if (has_label) list[next++] = row;
    }
    for (int64_t place = total + thread; place < places; place += kBlockSize) list[place] = rows;
    if (thread == 0) *count = scalar::Max<int64_t>(total, 1);
  }
};

}  // namespace

void LaunchLabelledRows(const Operands& operands, int64_t rows, int64_t places, int64_t ignored) {
  const auto output = [&](int i) { return static_cast<int64_t*>(operands.out[i].data); };
  BlockForEach(
      operands.stream, 1,
      ListLabelledRows{rows, places, ignored, static_cast<const int64_t*>(operands.in[0].data),
                       output(0), output(1), output(2)});
}

}  // namespace partita::cuda
