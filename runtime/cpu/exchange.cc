#include "runtime/cpu/exchange.h"

#include <algorithm>
#include <utility>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

constexpr int64_t kColumnsAtOnce = 1024;

}  // namespace

// A counting sort. Until the second pass, `places` holds the member of each choice that gets a
// copy.
std::unique_ptr<Kernel> PrepareRouteTokens(const Call& call, const Context& context) {
  const int64_t tokens = call.inputs[0].shape[0], choices = call.inputs[0].shape[1];
  const int64_t experts = call.inputs[1].shape[0], rows = call.outputs[0].shape[0];
  const int64_t members = call.attributes.Int("members");
  WorkspaceLayout layout;
  const auto last_token_slot = layout.Add<int64_t>(members);
  const auto next_slot = layout.Add<int64_t>(members);
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    const auto* ids = static_cast<const int64_t*>(inputs[0]);
    const auto* owners = static_cast<const int64_t*>(inputs[1]);
    auto* sources = static_cast<int64_t*>(outputs[0]);
    auto* places = static_cast<int64_t*>(outputs[1]);
    auto* counts = static_cast<int64_t*>(outputs[2]);
    int64_t* last_token = last_token_slot.In(workspace);
    int64_t* next = next_slot.In(workspace);
    std::fill_n(last_token, members, -1);
    std::fill_n(counts, 2 * members, 0);
    for (int64_t i = 0; i < tokens * choices; ++i) {
      const int64_t member = ids[i] >= 0 && ids[i] < experts ? owners[ids[i]] : -1;
      places[i] = -1;
      if (member < 0 || member >= members) continue;
      ++counts[2 * member + 1];
      if (std::exchange(last_token[member], i / choices) == i / choices) continue;
      ++counts[2 * member];
      places[i] = member;
    }
    int64_t listed = 0;
    for (int64_t member = 0; member < members; ++member)
      next[member] = std::exchange(listed, listed + counts[2 * member]);
    std::fill(sources + listed, sources + rows, tokens);
    for (int64_t i = 0; i < tokens * choices; ++i) {
      if (places[i] < 0) continue;
      places[i] = next[places[i]]++;
      sources[places[i]] = i / choices;
    }
  });
}

std::unique_ptr<Kernel> PrepareGatherSum(const Call& call, const Context& context) {
  const int64_t rows = call.inputs[0].shape[0], width = call.inputs[0].shape[1];
  const int64_t choices = call.inputs[1].shape[1];
  const DType dtype = call.inputs[0].dtype;
  const Parallel parallel(context.threads, call.inputs[1].shape[0], (width + 8) * choices);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    parallel.ForEach([&](int64_t token) {
      const std::span places(static_cast<const int64_t*>(inputs[1]) + token * choices, choices);
      for (int64_t column = 0; column < width; column += kColumnsAtOnce) {
        const int64_t columns = std::min(kColumnsAtOnce, width - column);
        float sums[kColumnsAtOnce];
        std::fill_n(sums, columns, 0.0F);
        for (const int64_t place : places) {
          if (place < 0 || place >= rows) continue;
          const simd::ConstFloats row = simd::ConstFloats{inputs[0], dtype} + place * width;
          simd::FoldEach(simd::Fold::kSum, {row + column}, sums, columns);
        }
        simd::Convert({sums}, simd::Floats{outputs[0], dtype} + (token * width + column), columns,
                      1);
      }
    });
  });
}

}  // namespace partita::cpu
