#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

class IdentityInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Its input, unchanged."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    return inputs;
  }

  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }

  std::vector<Value> Gradient(const Backward& backward) const override {
    return backward.output_gradients;
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 5})}}, {{Ints({4})}}, {{Bools({})}}};
  }

  bool IsView() const override { return true; }
  bool SelectsFromFirstInput() const override { return true; }
};

class StopGradientInfo : public IdentityInfo {
 public:
  std::string_view Summary() const override {
    return "Its input, which no gradient reaches this way.";
  }
  std::vector<Value> Gradient(const Backward& backward) const override { return {Value()}; }
  bool Differentiable(int input) const override { return false; }
};

const bool kIdentityRegistered = RegisterOp(ops::kIdentity, std::make_unique<IdentityInfo>());
const bool kStopGradientRegistered =
    RegisterOp("StopGradient", std::make_unique<StopGradientInfo>());

}  // namespace

Value StopGradient(Value x) { return x.builder().Apply("StopGradient", {x}); }

}  // namespace partita
