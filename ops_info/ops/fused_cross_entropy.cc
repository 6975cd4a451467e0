// FusedCrossEntropy(logits, labels, weights) -> (dlogits, sum_exp, target), on a rank that holds
// all classes. The sums are those of cross_entropy.cc, and dlogits is the gradient of the weighted
// sum of the rows' losses. Columns from `classes` on are padding, whose gradient is zero.

#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class FusedCrossEntropyInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Cross-entropy's sums and the logits' gradient, in one pass.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 3);
    ExpectNarrowFloat(inputs[0], "the logit tensor");
    ExpectRankAtLeast(inputs[0], 1, "the logit tensor");
    std::vector<TensorType> unpadded = inputs;
    int64_t& classes = unpadded[0].shape.back() = attributes.Int("classes");
    if (classes < 1 || classes > inputs[0].shape.back()) {
      throw InputError("the logits {} do not have {} classes", ToString(inputs[0]), classes);
    }
    const std::vector<TensorType> sums = InfoOf("CrossEntropySums").Infer(attributes, unpadded);
    return {inputs[0], sums[0], sums[1]};
  }

  Work WorkOf(const OpTypes& types) const override {
    return {9.0 * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = InfoOf("CrossEntropySums").Samples();
    for (const int64_t width : {16, 128}) {
      Sample padded = samples[width == 16 ? 0 : 1];
      padded.inputs[0].type.shape.back() = width;
      samples.push_back(padded);
    }
    return samples;
  }

  bool MayOverwrite(int input) const override { return input == 0; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input == 0 ? Autocast::kFollow : Autocast::kHigh;
  }
};

const bool kRegistered =
    RegisterOp(ops::kFusedCrossEntropy, std::make_unique<FusedCrossEntropyInfo>());

}  // namespace
}  // namespace partita
