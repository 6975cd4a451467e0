#include <cstring>
#include <optional>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/rows.h"

namespace partita::cpu {
namespace {

// One rank's part of the logits, and the weights that the smoothed label puts on it.
struct Logits {
  Logits(const Call& call, int threads)
      : dtype(call.inputs[0].dtype),
        pitch(call.inputs[0].shape.back()),
        width(std::min(pitch, call.attributes.Int("classes"))),
        first_class(call.input_shards[0].Begin(call.inputs[0].shape.size() - 1)),
        label_weight(1 - call.attributes.Float("smoothing")),
        even_weight(call.attributes.Float("smoothing") / call.attributes.Int("classes")),
        parallel(threads, NumElements(call.inputs[1].shape), 3 * width) {}

  simd::ConstFloats Row(Inputs inputs, int64_t row) const {
    return simd::ConstFloats{inputs[0], dtype} + row * pitch;
  }

  // Nothing if another rank holds the row's label, or if it has none.
  std::optional<int64_t> LabelColumn(Inputs inputs, int64_t row) const {
    const int64_t label = static_cast<const int64_t*>(inputs[1])[row];
    if (label < first_class || label - first_class >= width) return std::nullopt;
    return label - first_class;
  }

  // A weight of 0 is skipped, as its logit may be -inf.
  double Target(Inputs inputs, int64_t row, float shift) const {
    const simd::ConstFloats x = Row(inputs, row);
    double target = even_weight == 0 ? 0 : even_weight * simd::SumOfShifted(x, shift, width);
    if (const auto column = LabelColumn(inputs, row); column && label_weight != 0) {
      target += label_weight * simd::SumOfShifted(x + *column, shift, 1);
    }
    return target;
  }

  void WriteGradient(Inputs inputs, int64_t row, float shift, float d_sum_exp, float d_target,
                     void* output) const {
    const simd::ConstFloats x = Row(inputs, row);
    const simd::Floats dx = simd::Floats{output, dtype} + row * pitch;
    const auto write = [&](int64_t begin, int64_t end, double weight) {
      simd::ScaledExps(x + begin, shift, d_sum_exp, d_target * weight, dx + begin, end - begin);
    };
    std::memset((dx + width).data, 0, (pitch - width) * SizeOf(dtype));
    const std::optional<int64_t> column = LabelColumn(inputs, row);
    write(0, column.value_or(width), even_weight);
    if (!column) return;
    write(*column, *column + 1, even_weight + label_weight);
    write(*column + 1, width, even_weight);
  }

  DType dtype;
  int64_t pitch;
  int64_t width;  // Less any padding.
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
      const float shift = At(inputs[2], row);
      static_cast<float*>(outputs[0])[row] =
          simd::SumOfExps(logits.Row(inputs, row), shift, logits.width);
      static_cast<float*>(outputs[1])[row] = logits.Target(inputs, row, shift);
    });
  });
}

std::unique_ptr<Kernel> PrepareCrossEntropyGrad(const Call& call, const Context& context) {
  return MakeKernel([logits = Logits(call, context.threads)](Inputs inputs, Outputs outputs) {
    logits.parallel.ForEach([&](int64_t row) {
      logits.WriteGradient(inputs, row, At(inputs[2], row), At(inputs[3], row), At(inputs[4], row),
                           outputs[0]);
    });
  });
}

// A row comes from memory once, and its later passes find it in the cache.
std::unique_ptr<Kernel> PrepareFusedCrossEntropy(const Call& call, const Context& context) {
  return MakeKernel([logits = Logits(call, context.threads)](Inputs inputs, Outputs outputs) {
    logits.parallel.ForEach([&](int64_t row) {
      const simd::ConstFloats x = logits.Row(inputs, row);
      const float shift = simd::FoldRun(simd::Fold::kMax, {x}, logits.width);
      const float sum_exp = simd::SumOfExps(x, shift, logits.width);
      static_cast<float*>(outputs[1])[row] = sum_exp;
      static_cast<float*>(outputs[2])[row] = logits.Target(inputs, row, shift);
      const float weight = At(inputs[2], row);
      logits.WriteGradient(inputs, row, shift, weight / sum_exp, -weight, outputs[0]);
    });
  });
}

}  // namespace partita::cpu
