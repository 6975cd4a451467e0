#include <algorithm>

#include "ops_info/scan_description.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/recurrent.h"
#include "runtime/cpu/simd/channels.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

using enum CausalConvDescription::Operand;

// A task's rows, weights and sums stay in the first-level cache.
constexpr int64_t kTaskTokens = 128;
constexpr int64_t kTaskChannels = 512;

std::unique_ptr<Kernel> Prepare(const Call& call, const Context& context, bool backward) {
  const CausalConvDescription sizes(call, backward);
  const DType dtype = call.inputs[0].dtype;
  const int threads = context.threads;
  const int64_t channels = sizes.channels;
  const int64_t parts = CeilDiv(sizes.tokens(), kTaskTokens);
  const int64_t bands = CeilDiv(channels, kTaskChannels);
  const int64_t weights = sizes.taps * channels;
  WorkspaceLayout layout;
  const auto weight_slot = layout.Add<float>(weights);  // [taps, channels]
  const auto sums_slot = layout.Add<float>(backward ? parts * weights : 0);
  const Parallel parallel(threads, parts * bands,
                          kTaskTokens * std::min(channels, kTaskChannels) * sizes.taps);

  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    const TokenLinks links = sizes.LinksOf(inputs.data());
    float* weight = weight_slot.In(workspace);
    float* sums = sums_slot.In(workspace);
    simd::TransposeFloats({inputs[kWeight], dtype}, {weight},
                          {channels, sizes.taps, sizes.taps, channels});
    parallel.ForEach([&](int64_t task) {
      const int64_t part = task / bands;
      const int64_t first = task % bands * kTaskChannels;
      const int64_t width = std::min(kTaskChannels, channels - first);
      // From the token's own tap backwards.
      const int64_t last_tap = weights - channels + first;
      const simd::ConstTile by_lag(weight + last_tap, -channels);
      const simd::Tile sums_by_lag = {backward ? sums + part * weights + last_tap : nullptr,
                                      -channels};
      for (int64_t lag = 0; backward && lag < sizes.taps; ++lag)
        std::fill_n(sums_by_lag.Row(lag), width, 0.0F);
      const int64_t step = sizes.dilation * channels;
      const int64_t end = std::min(sizes.tokens(), (part + 1) * kTaskTokens);
      for (int64_t token = part * kTaskTokens; token < end; ++token) {
        const int64_t at = token * channels + first;
        const simd::Floats to = simd::Floats{outputs[0], dtype} + at;
        const simd::Taps earlier = {simd::ConstFloats{inputs[kInput], dtype} + at, -step,
                                    sizes.TapsBack(links, token), width};
        if (!backward) {
          simd::WeighTaps(earlier, by_lag, to);
          continue;
        }
        const auto dy = simd::ConstFloats{inputs[sizes.result_gradient_input()], dtype} + at;
        simd::WeighTaps({dy, step, sizes.TapsAhead(links, token), width}, by_lag, to);
        simd::AddTapProducts(earlier, dy, sums_by_lag);
      }
    });
    if (!backward) return;
    SumParts(sums, parts, weights, {weight}, threads);
    simd::TransposeFloats({weight}, {outputs[kWeight], dtype},
                          {sizes.taps, channels, channels, sizes.taps});
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareCausalConv(const Call& call, const Context& context) {
  return Prepare(call, context, /*backward=*/false);
}

std::unique_ptr<Kernel> PrepareCausalConvGrad(const Call& call, const Context& context) {
  return Prepare(call, context, /*backward=*/true);
}

}  // namespace partita::cpu
