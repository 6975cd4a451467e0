// LabelledRows(labels){ignored, places} -> (rows, places, count) moves the rows that have a label
// to the front of a list of `places` entries. `rows` is that list, and `places` says where in it
// each row went. An unused entry of either is out of range, so that Gather picks zeros for it.
// `count` is at least 1, so that the kernels which it limits always write their first rows.

#include <algorithm>

#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class LabelledRowsInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Lists the rows that have a label, for the head. Only the lowering makes it.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectDType(inputs[0], DType::kInt64, "the label tensor");
    ExpectRank(inputs[0], 1, "the label tensor");
    const int64_t places = attributes.Int("places");
    if (places < inputs[0].shape[0])
      throw InputError("{} places cannot hold the labels {}", places, ToString(inputs[0]));
    return {{DType::kInt64, {places}}, inputs[0], {DType::kInt64, {1}}};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto labels = inputs[0].values<int64_t>();
    const auto rows = outputs[0].values<int64_t>();
    const auto places = outputs[1].values<int64_t>();
    std::ranges::fill(rows, std::ssize(labels));
    std::ranges::fill(places, std::ssize(rows));
    const int64_t ignored = call.attributes.Int("ignored");
    int64_t count = 0;
    for (int64_t row = 0; row < std::ssize(labels); ++row) {
      if (labels[row] == ignored) continue;
      rows[count] = row;
      places[row] = count++;
    }
    outputs[2].values<int64_t>()[0] = std::max<int64_t>(count, 1);
  }

  std::vector<Sample> Samples() const override {
    return {{{Ints({9}, -1, 1)}, {{"ignored", -1}, {"places", 12}}},
            {{Ints({1031}, 0, 1)}, {{"ignored", 0}, {"places", 1500}}},
            {{Ints({5}, -100, -100)}, {{"ignored", -100}, {"places", 5}}},
            {{Ints({300}, 0, 9)}, {{"ignored", -100}, {"places", 300}}}};
  }
};

const bool kRegistered = RegisterOp(ops::kLabelledRows, std::make_unique<LabelledRowsInfo>());

}  // namespace
}  // namespace partita
