#include <algorithm>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/walk.h"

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

// Rows of one f32, as when the axis is the last, are too short to be worth a list or a vector.
std::unique_ptr<Kernel> PrepareScalarGatherGrad(const Table& table, int64_t count, int threads) {
  const Parallel parallel(threads, table.outer, table.extent + 4 * count);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    parallel.ForEach([&](int64_t outer) {
      const float* dy = static_cast<const float*>(inputs[0]) + outer * count;
      float* sums = static_cast<float*>(outputs[0]) + outer * table.extent;
      std::fill_n(sums, table.extent, 0.0F);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = table.LocalRow(static_cast<const int64_t*>(inputs[1])[i]);
        if (row != kNoRow) sums[row] += dy[i];
      }
    });
  });
}

// Each row gets a list of the positions that name it, and is then summed and written once. With
// `into`, a total comes before the other inputs.
std::unique_ptr<Kernel> PrepareRowSums(const Call& call, bool into, int threads) {
  const Table table(call.output_shards[0], call.attributes.Int("axis"));
  const int64_t count = NumElements(call.inputs.back().shape);
  const int64_t width = table.inner;
  const DType dy_type = call.inputs[into ? 1 : 0].dtype;
  const DType dtype = call.outputs[0].dtype;
  const Parallel parallel(threads, table.outer * table.extent,
                          (width + 8) * (1 + count / table.extent));
  WorkspaceLayout layout;
  const auto first_slot = layout.Add<int64_t>(table.extent);
  const auto next_slot = layout.Add<int64_t>(count);
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    int64_t* first = first_slot.In(workspace);
    int64_t* next = next_slot.In(workspace);
    std::fill_n(first, table.extent, kNoRow);
    for (int64_t i = count; i-- > 0;) {
      const int64_t row = table.LocalRow(static_cast<const int64_t*>(inputs.back())[i]);
      if (row != kNoRow) next[i] = std::exchange(first[row], i);
    }
    parallel.ForEach([&](int64_t item) {
      const int64_t head = first[item % table.extent];
      if (head == kNoRow && inputs[0] == outputs[0]) return;
      const simd::ConstFloats dy =
          simd::ConstFloats{inputs[into ? 1 : 0], dy_type} + item / table.extent * count * width;
      const simd::Floats out = simd::Floats{outputs[0], dtype} + item * width;
      if (head == kNoRow && !into) {
        std::fill_n(static_cast<char*>(out.data), width * SizeOf(dtype), 0);
        return;
      }
      const simd::ConstFloats start =
          into ? simd::ConstFloats{inputs[0], dtype} + item * width : dy + head * width;
      for (int64_t column = 0; column < width; column += kMaxColumns) {
        const int64_t columns = std::min(kMaxColumns, width - column);
        float sums[kMaxColumns];
        simd::Convert(start + column, {sums}, columns, 1);
        for (int64_t i = into ? head : next[head]; i != kNoRow; i = next[i]) {
          simd::FoldEach(simd::Fold::kSum, {dy + (i * width + column)}, sums, columns);
        }
        simd::Convert({sums}, out + column, columns, 1);
      }
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareGather(const Call& call, const Context& context) {
  const Table table(call.input_shards[0], call.attributes.Int("axis"));
  const int64_t count = NumElements(call.inputs[1].shape);
  const int64_t width = table.inner;
  const Walk<2> picks({table.outer, count}, {Shape{table.extent * width, 0}, Shape{0, 1}});
  const Parallel parallel(context.threads, picks.size(), width + 4);
  return VisitBits(call.inputs[0].dtype, [&]<typename T>(T) {
    return MakeKernel([=](Inputs inputs, Outputs outputs) {
      parallel.ForRanges([&](int64_t begin, int64_t end) {
        picks.ForRuns(begin, end, [&](int64_t first, const auto& offsets, int64_t run) {
          const auto [data_step, index_step] = picks.steps();
          const T* data = static_cast<const T*>(inputs[0]) + offsets[0];
          const int64_t* index = static_cast<const int64_t*>(inputs[1]) + offsets[1];
          T* to = static_cast<T*>(outputs[0]) + first * width;
          for (int64_t i = 0; i < run; ++i, data += data_step, index += index_step, to += width) {
            const int64_t row = table.LocalRow(*index);
            if (row == kNoRow) {
              std::fill_n(to, width, T{0});
            } else if (width == 1) {
              *to = data[row];
            } else {
              std::copy_n(data + row * width, width, to);
            }
          }
        });
      });
    });
  });
}

std::unique_ptr<Kernel> PrepareGatherGrad(const Call& call, const Context& context) {
  const Table table(call.output_shards[0], call.attributes.Int("axis"));
  if (table.inner > 1) return PrepareRowSums(call, /*into=*/false, context.threads);
  if (IsHalf(call.inputs[0].dtype)) return PrepareWidened(PrepareGatherGrad, call, context);
  return PrepareScalarGatherGrad(table, NumElements(call.inputs[1].shape), context.threads);
}

std::unique_ptr<Kernel> PrepareGatherGradInto(const Call& call, const Context& context) {
  return PrepareRowSums(call, /*into=*/true, context.threads);
}

}  // namespace partita::cpu
