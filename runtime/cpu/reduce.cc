#include <algorithm>
#include <limits>

#include "graph/arithmetic.h"
#include "graph/array.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

using simd::Fold;

constexpr int64_t kMaxColumns = 1024;
// Long reductions with few outputs are cut into parts, by their shape alone, so that every thread
// count adds in the same order.
constexpr int64_t kWantedItems = 256;
constexpr int64_t kLeastPartElements = 32768;
// Columns add up in f32 for this many rows, and then in f64.
constexpr int64_t kRowsInFloat32 = 64;

template <typename T>
T IdentityOf(Fold fold) {
  using Limits = std::numeric_limits<T>;
  if (fold == Fold::kMax) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  if (fold == Fold::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return 0;
}

template <typename T>
T Combine(Fold fold, T a, T b) {
  if (fold == Fold::kMax) return scalar::Max(a, b);
  return fold == Fold::kMin ? scalar::Min(a, b) : scalar::Add(a, b);
}

// A source folds a run of elements into one total, or each of a row's into its own.
struct FloatSource {
  using Total = double;
  using RowTotal = float;
  static constexpr DType kTotalType = DType::kFloat64;

  Fold fold;
  simd::Terms terms;

  simd::Terms At(int64_t offset, int64_t output) const {
    simd::Terms moved{terms.x + offset};
    if (terms.weights.data != nullptr) moved.weights = terms.weights + offset;
    if (terms.mean != nullptr) moved.mean = terms.mean + output;
    return moved;
  }
  double FoldRun(int64_t offset, int64_t output, int64_t count) const {
    return simd::FoldRun(fold, At(offset, output), count);
  }
  void FoldEach(int64_t offset, int64_t output, float* totals, int64_t count, int64_t rows,
                int64_t stride) const {
    simd::FoldEach(fold, At(offset, output), totals, count, rows, stride);
  }
};

struct IntegerSource {
  using Total = int64_t;
  using RowTotal = int64_t;
  static constexpr DType kTotalType = DType::kInt64;

  Fold fold;
  const int64_t* x;

  int64_t FoldRun(int64_t offset, int64_t, int64_t count) const {
    int64_t total = x[offset];
    for (int64_t i = 1; i < count; ++i) total = Combine(fold, total, x[offset + i]);
    return total;
  }
  void FoldEach(int64_t offset, int64_t, int64_t* totals, int64_t count, int64_t rows,
                int64_t stride) const {
    for (int64_t row = 0; row < rows; ++row, offset += stride) {
      for (int64_t i = 0; i < count; ++i) totals[i] = Combine(fold, totals[i], x[offset + i]);
    }
  }
};

Shape Quotient(Shape shape, const Shape& divisors) {
  for (size_t d = 0; d < shape.size(); ++d) shape[d] /= divisors[d];
  return shape;
}

// Reduces `input` to `output`, which has 1 for each reduced dimension. Its unit of work is a strip:
// neighbouring outputs where the innermost dimension is kept, and else a single one.
class Reducer {
 public:
  Reducer(const Shape& input, const Shape& output, int threads)
      : kept_(output, {RowMajorStrides(input)}),
        reduced_(Quotient(input, output), {RowMajorStrides(input)}),
        row_(kept_.steps()[0] == 1 ? kept_.run() : 1),
        strips_in_row_(CeilDiv(row_, kMaxColumns)),
        strips_(kept_.size() / row_ * strips_in_row_),
        strip_cost_(reduced_.size() * row_ / strips_in_row_),
        parts_(std::clamp<int64_t>(strip_cost_ / kLeastPartElements, 1,
                                   CeilDiv(kWantedItems, strips_))),
        parallel_(threads, strips_ * parts_, strip_cost_ / parts_) {}

  int64_t workspace_bytes() const {
    return parts_ == 1 ? 0 : parts_ * kept_.size() * sizeof(double);
  }

  template <typename Source>
  void Run(const Source& source, void* out, DType dtype, void* workspace) const {
    using Total = Source::Total;
    auto* const partial = static_cast<Total*>(workspace);
    const int64_t outputs = kept_.size();
    const int64_t element_size = SizeOf(dtype);
    parallel_.ForEach([&](int64_t item) {
      const int64_t part = item / strips_;
      const int64_t column = item % strips_in_row_ * kMaxColumns;
      const int64_t output = item % strips_ / strips_in_row_ * row_ + column;
      const int64_t columns = std::min(kMaxColumns, row_ - column);
      Total local[kMaxColumns];
      FoldStrip(source, output, columns, part,
                parts_ == 1 ? local : partial + part * outputs + output);
      if (parts_ > 1) return;
      ConvertElements(local, Source::kTotalType,
                      static_cast<std::byte*>(out) + output * element_size, dtype, columns);
    });
    if (parts_ == 1) return;
    for (int64_t part = 1; part < parts_; ++part) {
      for (int64_t i = 0; i < outputs; ++i) {
        partial[i] = Combine(source.fold, partial[i], partial[part * outputs + i]);
      }
    }
    ConvertElements(partial, Source::kTotalType, out, dtype, outputs);
  }

 private:
  template <typename Source, typename Total>
  void FoldStrip(const Source& source, int64_t output, int64_t columns, int64_t part,
                 Total* totals) const {
    const int64_t base = kept_.OffsetsAt(output)[0];
    const int64_t begin = reduced_.size() * part / parts_;
    const int64_t end = reduced_.size() * (part + 1) / parts_;
    std::fill_n(totals, columns, IdentityOf<Total>(source.fold));
    if (row_ == 1) {
      reduced_.ForRuns(begin, end, [&](int64_t, const auto& offsets, int64_t count) {
        *totals = Combine(source.fold, *totals, source.FoldRun(base + offsets[0], output, count));
      });
      return;
    }
    using RowTotal = Source::RowTotal;
    for (int64_t first = begin; first < end; first += kRowsInFloat32) {
      RowTotal recent[kMaxColumns];
      std::fill_n(recent, columns, IdentityOf<RowTotal>(source.fold));
      const int64_t last = std::min(end, first + kRowsInFloat32);
      reduced_.ForRuns(first, last, [&](int64_t, const auto& offsets, int64_t rows) {
        source.FoldEach(base + offsets[0], output, recent, columns, rows, reduced_.steps()[0]);
      });
      for (int64_t i = 0; i < columns; ++i) {
        totals[i] = Combine<Total>(source.fold, totals[i], recent[i]);
      }
    }
  }

  Walk<1> kept_;
  Walk<1> reduced_;
  int64_t row_;  // How many outputs are neighbours in the input too.
  int64_t strips_in_row_;
  int64_t strips_;
  int64_t strip_cost_;
  int64_t parts_;
  Parallel parallel_;
};

std::unique_ptr<Kernel> PrepareReduce(Fold fold, const Call& call, int threads) {
  const Reducer reducer(call.inputs[0].shape, call.outputs[0].shape, threads);
  const DType from = call.inputs[0].dtype;
  const DType to = call.outputs[0].dtype;
  return MakeKernel(
      reducer.workspace_bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
        if (IsFloat(from)) {
          reducer.Run(FloatSource{fold, {{inputs[0], from}}}, outputs[0], to, workspace);
        } else {
          reducer.Run(IntegerSource{fold, static_cast<const int64_t*>(inputs[0])}, outputs[0], to,
                      workspace);
        }
      });
}

Reducer ChannelReducer(const Shape& x, int threads) {
  Shape channels(x.size(), 1);
  channels.back() = x.back();
  return {x, channels, threads};
}

}  // namespace

std::unique_ptr<Kernel> PrepareReduceSum(const Call& call, const Context& context) {
  return PrepareReduce(Fold::kSum, call, context.threads);
}

std::unique_ptr<Kernel> PrepareReduceMax(const Call& call, const Context& context) {
  return PrepareReduce(Fold::kMax, call, context.threads);
}

std::unique_ptr<Kernel> PrepareReduceMin(const Call& call, const Context& context) {
  return PrepareReduce(Fold::kMin, call, context.threads);
}

std::unique_ptr<Kernel> PrepareSquaredDeviation(const Call& call, const Context& context) {
  const Reducer reducer = ChannelReducer(call.inputs[0].shape, context.threads);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel(reducer.workspace_bytes(), [=](Inputs inputs, Outputs outputs,
                                                   void* workspace) {
    const simd::Terms terms{.x = {inputs[0], dtype}, .mean = static_cast<const float*>(inputs[1])};
    reducer.Run(FloatSource{Fold::kWeightedDeviation, terms}, outputs[0], DType::kFloat32,
                workspace);
  });
}

std::unique_ptr<Kernel> PrepareBatchNormSums(const Call& call, const Context& context) {
  const Reducer reducer = ChannelReducer(call.inputs[0].shape, context.threads);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel(
      reducer.workspace_bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
        const simd::ConstFloats dy{inputs[0], dtype};
        const simd::Terms terms{{inputs[1], dtype}, dy, static_cast<const float*>(inputs[2])};
        reducer.Run(FloatSource{Fold::kSum, {dy}}, outputs[0], DType::kFloat32, workspace);
        reducer.Run(FloatSource{Fold::kWeightedDeviation, terms}, outputs[1], DType::kFloat32,
                    workspace);
      });
}

}  // namespace partita::cpu
