#include <optional>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/rows.h"

namespace partita::cpu {
namespace {

// One rank's part of the logits, and the weights that the smoothed label puts on it.
struct Logits {
  Logits(const Call& call, int threads)
      : dtype(call.inputs[0].dtype),
        width(call.inputs[0].shape.back()),
        first_class(call.input_shards[0].Begin(call.inputs[0].shape.size() - 1)),
        label_weight(1 - call.attributes.Float("smoothing")),
        even_weight(call.attributes.Float("smoothing") / call.attributes.Int("classes")),
        parallel(threads, NumElements(call.inputs[1].shape), 3 * width) {}

  simd::ConstFloats Row(Inputs inputs, int64_t row) const {
    return simd::ConstFloats{inputs[0], dtype} + row * width;
  }

  // Nothing if another rank holds the row's label, or if it has none.
  std::optional<int64_t> LabelColumn(Inputs inputs, int64_t row) const {
    const int64_t label = static_cast<const int64_t*>(inputs[1])[row];
    if (label < first_class || label - first_class >= width) return std::nullopt;
    return label - first_class;
  }

  DType dtype;
  int64_t width;
  int64_t first_class;
  double label_weight;
  double even_weight;
  Parallel parallel;
};

float At(const void* floats, int64_t row) { return static_cast<const float*>(floats)[row]; }

}  // namespace

std::unique_ptr<Kernel> PrepareCrossEntropySums(const Call& call, const Context& context) {
  return MakeKernel([logits = Logits(call, context.threads)](Inputs inputs, Outputs outputs) {
    logits.parallel.ForEach([&](int64_t row) {
      const simd::ConstFloats x = logits.Row(inputs, row);
      const float shift = At(inputs[2], row);
      // A weight of 0 is skipped, as its logit may be -inf.
      double target = 0;
      if (logits.even_weight != 0) {
        target += logits.even_weight * simd::SumOfShifted(x, shift, logits.width);
      }
      if (const auto column = logits.LabelColumn(inputs, row); column && logits.label_weight != 0) {
        target += logits.label_weight * simd::SumOfShifted(x + *column, shift, 1);
      }
      static_cast<float*>(outputs[0])[row] = simd::SumOfExps(x, shift, logits.width);
      static_cast<float*>(outputs[1])[row] = target;
    });
  });
}

std::unique_ptr<Kernel> PrepareCrossEntropyGrad(const Call& call, const Context& context) {
  return MakeKernel([logits = Logits(call, context.threads)](Inputs inputs, Outputs outputs) {
    logits.parallel.ForEach([&](int64_t row) {
      const simd::ConstFloats x = logits.Row(inputs, row);
      const simd::Floats dx = simd::Floats{outputs[0], logits.dtype} + row * logits.width;
      const auto write = [&](int64_t begin, int64_t end, double weight) {
        simd::ScaledExps(x + begin, At(inputs[2], row), At(inputs[3], row),
                         At(inputs[4], row) * weight, dx + begin, end - begin);
      };
      const std::optional<int64_t> column = logits.LabelColumn(inputs, row);
      write(0, column.value_or(logits.width), logits.even_weight);
      if (!column) return;
      write(*column, *column + 1, logits.even_weight + logits.label_weight);
      write(*column + 1, logits.width, logits.even_weight);
    });
  });
}

}  // namespace partita::cpu
