// BatchMoments. A band of rows is summed, and then measured against its own mean while it is still
// in the cache. The bands are joined in float64, in an order that no thread count changes.

#include <algorithm>

#include "graph/arithmetic.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {

std::unique_ptr<Kernel> PrepareBatchMoments(const Call& call, const Context& context) {
  constexpr int64_t kBandRows = 64;
  const AxisView view(call.inputs[0].shape);
  const int64_t channels = view.extent;
  const int64_t bands = CeilDiv(view.outer, kBandRows);
  const Parallel parallel(context.threads, bands, 2 * view.outer * channels / bands);
  const DType dtype = call.inputs[0].dtype;
  WorkspaceLayout layout;
  const auto means = layout.Add<float>(bands * channels);
  const auto deviations = layout.Add<float>(bands * channels);
  const auto joined = layout.Add<double>(2 * channels);
  const auto rows_of = [=](int64_t band) {
    return std::min(kBandRows, view.outer - band * kBandRows);
  };
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    parallel.ForEach([&](int64_t band) {
      const auto x = simd::ConstFloats{inputs[0], dtype} + band * kBandRows * channels;
      float* mean = means.In(workspace) + band * channels;
      const auto fold = [&](simd::Fold kind, float* totals) {
        std::fill_n(totals, channels, 0.0F);
        simd::FoldEach(kind, {.x = x, .mean = mean}, totals, channels, rows_of(band), channels);
      };
      fold(simd::Fold::kSum, mean);
      simd::Convert({mean}, {mean}, channels, 1.0F / rows_of(band));
      fold(simd::Fold::kWeightedDeviation, deviations.In(workspace) + band * channels);
    });
    // Measured from the first band's mean, the sums below cancel little.
    const float* origin = means.In(workspace);
    double* sums = joined.In(workspace);
    double* squares = sums + channels;
    std::fill_n(sums, 2 * channels, 0.0);
    for (int64_t band = 0; band < bands; ++band) {
      const double rows = rows_of(band);
      const float* deviation = deviations.In(workspace) + band * channels;
      for (int64_t c = 0; c < channels; ++c) {
        const double shift = double{origin[band * channels + c]} - origin[c];
        sums[c] += rows * shift;
        squares[c] += deviation[c] + rows * shift * shift;
      }
    }
    for (int64_t c = 0; c < channels; ++c) {
      static_cast<float*>(outputs[0])[c] = sums[c] + double{origin[c]} * view.outer;
      static_cast<float*>(outputs[1])[c] = squares[c] - sums[c] * sums[c] / view.outer;
    }
  });
}

}  // namespace partita::cpu
