#include <algorithm>
#include <string>

#include "graph/arithmetic.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

constexpr int64_t kStripColumns = 256;
constexpr int64_t kOutOfRange = -1;

// Pairs each element of the indices with the element of the data that it names. Elements that may
// name the same one are visited by one thread, in order.
class ElementWalk {
 public:
  ElementWalk(const Call& call, int threads)
      : axis_(call.attributes.Int("axis")),
        data_(call.inputs[0].shape, axis_),
        indices_(call.inputs[1].shape, axis_),
        outer_(Across(call, 0, axis_)),
        inner_(Across(call, axis_ + 1, call.inputs[0].shape.size())),
        strips_(CeilDiv(indices_.inner, kStripColumns)),
        parallel_(threads, indices_.outer * strips_,
                  8 * indices_.extent * indices_.inner / strips_) {}

  // Calls `body(position in the indices, offset in the data or kOutOfRange)`.
  template <typename Body>
  void ForEach(const void* indices, const Body& body) const {
    parallel_.ForEach([&](int64_t item) {
      const int64_t outer = item / strips_;
      const int64_t begin = item % strips_ * kStripColumns;
      const int64_t end = std::min(indices_.inner, begin + kStripColumns);
      const int64_t base = outer_.OffsetsAt(outer)[0];
      inner_.ForRuns(begin, end, [&](int64_t column, const auto& offsets, int64_t count) {
        for (int64_t along = 0; along < indices_.extent; ++along) {
          const int64_t first = (outer * indices_.extent + along) * indices_.inner + column;
          for (int64_t i = 0; i < count; ++i) {
            int64_t index = static_cast<const int64_t*>(indices)[first + i];
            if (index < 0) index += data_.extent;
            const int64_t across = base + offsets[0] + i * inner_.steps()[0];
            body(first + i,
                 index >= 0 && index < data_.extent ? across + index * data_.inner : kOutOfRange);
          }
        }
      });
    });
  }

 private:
  // Follows the data along the indices' dimensions [begin, end).
  static Walk<1> Across(const Call& call, int64_t begin, int64_t end) {
    const Shape& extents = call.inputs[1].shape;
    const Shape strides = RowMajorStrides(call.inputs[0].shape);
    return {Shape(extents.begin() + begin, extents.begin() + end),
            {Shape(strides.begin() + begin, strides.begin() + end)}};
  }

  int64_t axis_;
  AxisView data_;
  AxisView indices_;
  Walk<1> outer_;
  Walk<1> inner_;
  int64_t strips_;
  Parallel parallel_;
};

template <typename T>
using Combine = T (*)(T old, T update);

template <typename T>
std::unique_ptr<Kernel> PrepareScatter(Combine<T> combine, const Call& call,
                                       const Context& context) {
  const ElementWalk walk(call, context.threads);
  const Parallel copy(context.threads, NumElements(call.inputs[0].shape), 1);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto* data = static_cast<const T*>(inputs[0]);
    const auto* updates = static_cast<const T*>(inputs[2]);
    auto* out = static_cast<T*>(outputs[0]);
    if (data != out) {
      copy.ForRanges(
          [&](int64_t begin, int64_t end) { std::copy(data + begin, data + end, out + begin); });
    }
    walk.ForEach(inputs[1], [&](int64_t position, int64_t offset) {
      if (offset != kOutOfRange) out[offset] = combine(out[offset], updates[position]);
    });
  });
}

template <typename T>
Combine<T> CombineOf(const std::string& reduction) {
  if (reduction == "max") return scalar::Max<T>;
  if (reduction == "min") return scalar::Min<T>;
  return reduction == "add" ? scalar::Add<T> : scalar::Mul<T>;
}

}  // namespace

std::unique_ptr<Kernel> PrepareGatherElements(const Call& call, const Context& context) {
  const ElementWalk walk(call, context.threads);
  return VisitBits(call.inputs[0].dtype, [&]<typename T>(T) {
    return MakeKernel([walk](Inputs inputs, Outputs outputs) {
      const auto* data = static_cast<const T*>(inputs[0]);
      walk.ForEach(inputs[1], [&](int64_t position, int64_t offset) {
        static_cast<T*>(outputs[0])[position] = offset == kOutOfRange ? 0 : data[offset];
      });
    });
  });
}

std::unique_ptr<Kernel> PrepareScatterElements(const Call& call, const Context& context) {
  const DType dtype = call.inputs[0].dtype;
  const std::string& reduction = call.attributes.String("reduction");
  if (reduction == "none") {
    return VisitBits(dtype, [&]<typename T>(T) {
      return PrepareScatter<T>([](T, T update) { return update; }, call, context);
    });
  }
  switch (dtype) {
    case DType::kFloat32: return PrepareScatter(CombineOf<float>(reduction), call, context);
    case DType::kFloat64: return PrepareScatter(CombineOf<double>(reduction), call, context);
    case DType::kInt64: return PrepareScatter(CombineOf<int64_t>(reduction), call, context);
    default:
      if (!IsHalf(dtype)) RefuseTypes(call);
      return PrepareWidened(PrepareScatterElements, call, context);
  }
}

}  // namespace partita::cpu
