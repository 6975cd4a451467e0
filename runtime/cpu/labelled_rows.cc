#include "runtime/cpu/labelled_rows.h"

#include <algorithm>

namespace partita::cpu {

std::unique_ptr<Kernel> PrepareLabelledRows(const Call& call, const Context&) {
  const int64_t rows = call.inputs[0].shape[0];
  const int64_t places = call.outputs[0].shape[0];
  const int64_t ignored = call.attributes.Int("ignored");
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto* labels = static_cast<const int64_t*>(inputs[0]);
    auto* list = static_cast<int64_t*>(outputs[0]);
    int64_t count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const bool has_label = labels[row] != ignored;
      static_cast<int64_t*>(outputs[1])[row] = has_label ? count : places;
      if (has_label) list[count++] = row;
    }
    std::fill(list + count, list + places, rows);
    *static_cast<int64_t*>(outputs[2]) = std::max<int64_t>(count, 1);
  });
}

}  // namespace partita::cpu
