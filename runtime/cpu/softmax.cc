#include <algorithm>

#include "graph/arithmetic.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/rows.h"

namespace partita::cpu {
namespace {

constexpr int64_t kCostOfElement = 4;

// The lines along the axis: rows if it is the last, and else strips of neighbouring columns.
class Lines {
 public:
  Lines(const Call& call, int threads)
      : view_(call.inputs[0].shape, call.attributes.Int("axis")),
        strips_(CeilDiv(view_.inner, simd::kMaxLanes)),
        parallel_(threads, view_.outer * strips_,
                  kCostOfElement * view_.extent * view_.inner / strips_) {}

  int64_t size() const { return view_.extent; }
  int64_t stride() const { return view_.inner; }

  // Calls `body(offset, columns)`.
  template <typename Body>
  void ForEach(const Body& body) const {
    parallel_.ForEach([&](int64_t item) {
      const int64_t column = item % strips_ * simd::kMaxLanes;
      body(item / strips_ * size() * stride() + column,
           std::min(simd::kMaxLanes, stride() - column));
    });
  }

 private:
  AxisView view_;
  int64_t strips_;
  Parallel parallel_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareSoftmax(const Call& call, const Context& context) {
  const Lines lines(call, context.threads);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const simd::ConstFloats x{inputs[0], dtype};
    const simd::Floats y{outputs[0], dtype};
    lines.ForEach([&](int64_t at, int64_t columns) {
      if (lines.stride() == 1) return simd::Softmax(x + at, y + at, lines.size());
      simd::SoftmaxColumns(x + at, y + at, lines.size(), lines.stride(), columns);
    });
  });
}

std::unique_ptr<Kernel> PrepareSoftmaxGrad(const Call& call, const Context& context) {
  const Lines lines(call, context.threads);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const simd::ConstFloats dy{inputs[0], dtype};
    const simd::ConstFloats y{inputs[1], dtype};
    const simd::Floats dx{outputs[0], dtype};
    lines.ForEach([&](int64_t at, int64_t columns) {
      if (lines.stride() == 1) return simd::SoftmaxGrad(dy + at, y + at, dx + at, lines.size());
      simd::SoftmaxGradColumns(dy + at, y + at, dx + at, lines.size(), lines.stride(), columns);
    });
  });
}

}  // namespace partita::cpu
