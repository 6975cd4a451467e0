#include "runtime/cpu/expert_load.h"

#include <algorithm>

namespace partita::cpu {

std::unique_ptr<Kernel> PrepareExpertLoad(const Call& call, const Context&) {
  const int64_t experts = call.outputs[0].shape.back();
  const int64_t lines = NumElements(call.outputs[0].shape) / experts;
  const int64_t in_line = NumElements(call.inputs[0].shape) / lines;
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto* ids = static_cast<const int64_t*>(inputs[0]);
    auto* counts = static_cast<int64_t*>(outputs[0]);
    std::fill_n(counts, lines * experts, 0);
    for (int64_t line = 0; line < lines; ++line) {
      for (const int64_t id : std::span(ids + line * in_line, in_line)) {
        if (id >= 0 && id < experts) ++counts[line * experts + id];
      }
    }
  });
}

}  // namespace partita::cpu
