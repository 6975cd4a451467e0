#include <algorithm>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

constexpr int64_t kNoRow = -1;
constexpr int64_t kMaxColumns = 1024;

// One rank's rows of a table that may be split along the axis.
struct Table : AxisView {
  Table(const Shard& shard, int64_t axis)
      : AxisView(shard.LocalShape(), axis),
        first_row(shard.Begin(axis)),
        global_rows(shard.GlobalShape()[axis]) {}

  int64_t LocalRow(int64_t index) const {
    if (index < 0) index += global_rows;
    return index >= first_row && index < first_row + extent ? index - first_row : kNoRow;
  }

  int64_t first_row;
  int64_t global_rows;
};

}  // namespace

std::unique_ptr<Kernel> PrepareGather(const Call& call, const Context& context) {
  const Table table(call.input_shards[0], call.attributes.Int("axis"));
  const int64_t count = NumElements(call.inputs[1].shape);
  const int64_t width = table.inner;
  const Parallel parallel(context.threads, table.outer * count, width + 8);
  return VisitBits(call.inputs[0].dtype, [&]<typename T>(T) {
    return MakeKernel([=](Inputs inputs, Outputs outputs) {
      const auto* indices = static_cast<const int64_t*>(inputs[1]);
      parallel.ForEach([&](int64_t item) {
        const int64_t row = table.LocalRow(indices[item % count]);
        const T* rows = static_cast<const T*>(inputs[0]) + item / count * table.extent * width;
        T* to = static_cast<T*>(outputs[0]) + item * width;
        if (row == kNoRow) {
          std::fill_n(to, width, T{0});
        } else {
          std::copy_n(rows + row * width, width, to);
        }
      });
    });
  });
}

std::unique_ptr<Kernel> PrepareGatherGrad(const Call& call, const Context& context) {
  const Table table(call.output_shards[0], call.attributes.Int("axis"));
  const int64_t count = NumElements(call.inputs[1].shape);
  const int64_t width = table.inner;
  const Parallel parallel(context.threads, table.outer * table.extent,
                          (width + 8) * (1 + count / table.extent));
  const DType dtype = call.inputs[0].dtype;
  const int64_t row_bytes = width * SizeOf(dtype);
  WorkspaceLayout layout;
  const auto first_slot = layout.Add<int64_t>(table.extent);
  const auto next_slot = layout.Add<int64_t>(count);
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    // Each row gets a list of the positions that name it, and is then summed and written once.
    int64_t* first = first_slot.In(workspace);
    int64_t* next = next_slot.In(workspace);
    std::fill_n(first, table.extent, kNoRow);
    for (int64_t i = count; i-- > 0;) {
      const int64_t row = table.LocalRow(static_cast<const int64_t*>(inputs[1])[i]);
      if (row != kNoRow) next[i] = std::exchange(first[row], i);
    }
    parallel.ForEach([&](int64_t item) {
      const simd::ConstFloats dy =
          simd::ConstFloats{inputs[0], dtype} + item / table.extent * count * width;
      const simd::Floats out = simd::Floats{outputs[0], dtype} + item * width;
      const int64_t head = first[item % table.extent];
      if (head == kNoRow) {
        std::fill_n(static_cast<char*>(out.data), row_bytes, 0);
        return;
      }
      for (int64_t column = 0; column < width; column += kMaxColumns) {
        const int64_t columns = std::min(kMaxColumns, width - column);
        float sums[kMaxColumns];
        simd::Convert(dy + (head * width + column), {sums}, columns, 1);
        for (int64_t i = next[head]; i != kNoRow; i = next[i]) {
          simd::FoldEach(simd::Fold::kSum, {dy + (i * width + column)}, sums, columns);
        }
        simd::Convert({sums}, out + column, columns, 1);
      }
    });
  });
}

}  // namespace partita::cpu
