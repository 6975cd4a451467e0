// FusedMatMul(a, b[, bias][, addend][, saved]) -> (y[, z]), where z = a b + bias + addend and y is
// the activation of z. The bias runs along the output's last letters, those that only b has.

#include <algorithm>
#include <array>

#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

constexpr std::array<std::string_view, 5> kActivations = {"", "Relu", "Gelu", "GeluTanh",
                                                          "GeluTanhGrad"};

class FusedMatMulInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "MatMul, then a bias, an addend and an activation.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const std::string& activation = attributes.String("activation");
    if (std::ranges::count(kActivations, activation) == 0) {
      throw InputError("'{}' is no activation of a product", activation);
    }
    const bool has_bias = attributes.Flag("has_bias");
    const bool has_full_input = attributes.Flag("has_addend") || activation == "GeluTanhGrad";
    ExpectCount(inputs, 2 + (has_bias ? 1 : 0) + (has_full_input ? 1 : 0));
    ExpectNarrowFloat(inputs[0], "the first operand");
    TensorType y = InfoOf("MatMul").Infer(attributes, {inputs[0], inputs[1]})[0];
    if (has_bias) {
      ExpectRank(inputs[2], 1, "the bias");
      int64_t columns = 1;
      for (size_t d = y.shape.size(); d > 0 && columns < inputs[2].shape[0];)
        columns *= y.shape[--d];
      ExpectType(inputs[2], {y.dtype, {columns}}, "the bias");
    }
    if (attributes.Flag("wide")) y.dtype = DType::kFloat32;
    if (has_full_input) ExpectType(inputs.back(), y, "the last input");
    return std::vector(attributes.Flag("keeps_sum") ? 2 : 1, y);
  }

  Work WorkOf(const OpTypes& types) const override {
    Work work = InfoOf("MatMul").WorkOf({types.attributes, {types.inputs[0], types.inputs[1]}});
    work.bytes = OperandBytes(types);
    return work;
  }

  std::vector<Sample> Samples() const override {
    const auto sample = [](const char* equation, std::vector<Sample::Input> inputs,
                           const char* activation, std::initializer_list<const char*> flags) {
      Sample result{std::move(inputs), {{"equation", equation}, {"activation", activation}}};
      for (const char* flag : flags) result.attributes.Set(flag, 1);
      return result;
    };
    const Sample::Input x = Floats({2, 5, 7});
    const Sample::Input y = Floats({2, 5, 3});
    const Sample::Input low = {{DType::kBFloat16, {9, 8}}};
    return {
        sample("bmk,kn->bmn", {x, Floats({7, 3}), Floats({3})}, "", {"has_bias"}),
        sample("bmk,nk->bmn", {x, Floats({3, 7}), Floats({3}), y}, "", {"has_bias", "has_addend"}),
        sample("bmk,kn->bmn", {x, Floats({7, 3}), Floats({3}), y}, "Relu",
               {"has_bias", "has_addend"}),
        sample("mk,kn->mn", {Floats({16, 8}), Floats({8, 24}), Floats({24})}, "GeluTanh",
               {"has_bias", "keeps_sum"}),
        sample("bmk,kn->bmn", {x, Floats({7, 3}), Floats({3})}, "GeluTanh", {"has_bias"}),
        sample("bmk,kn->bmn", {x, Floats({7, 3})}, "Gelu", {"keeps_sum"}),
        sample("mk,nk->mn", {Floats({16, 8}), Floats({24, 8}), Floats({16, 24})}, "GeluTanhGrad",
               {}),
        sample("bmk,kn->bmn", {x, Floats({7, 3}), y}, "GeluTanhGrad", {}),
        sample("bmk,khd->bmhd", {x, Floats({7, 2, 3}), Floats({6})}, "Relu", {"has_bias"}),
        sample("bmk,bmn->nk", {x, y, Floats({3, 7})}, "", {"has_addend"}),
        sample("bqhd,bkhd->bhqk",
               {Floats({2, 5, 3, 4}), Floats({2, 6, 3, 4}), Floats({2, 3, 5, 6})}, "",
               {"has_addend"}),
        sample("mk,mn->kn", {low, low, Floats({8, 8})}, "", {"has_addend", "wide"}),
        sample("mk,mn->nk", {low, low}, "", {"wide"})};
  }

  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input >= 2 && attributes.Flag("wide") ? Autocast::kHigh : Autocast::kLow;
  }
  KernelFamily Family() const override { return KernelFamily::kProduct; }
  std::string Detail(const Attributes& attributes) const override { return attributes.ToString(); }
};

const bool kRegistered = RegisterOp(ops::kFusedMatMul, std::make_unique<FusedMatMulInfo>());

}  // namespace
}  // namespace partita
