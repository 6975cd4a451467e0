// LinearAttention, SelectiveScan and CausalConv, and their gradients. ops_info/scan_description.h
// has the order of the operands.

#include "ops_info/ops/scans.h"

#include <algorithm>
#include <array>
#include <string>

#include "graph/arithmetic.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/sample_inputs.h"
#include "ops_info/ops/scans_reference.h"
#include "ops_info/scan_gpu_layouts.h"

namespace partita {
namespace {

using enum FactorKind;

struct ScanOperand {
  std::string_view role;
  std::string_view dims;  // The letters of each dimension's factors, with spaces between.
  bool is_wide = false;   // In float32 under mixed precision.
};

constexpr ScanOperand kDocumentStarts = {"the tensor of documents' starts", "b s"};

Sample::Input SampleStarts(int64_t batch, int64_t length) {
  return Ints({batch, length}, -length, length);
}

// What sets each scan apart. `kResult` is the operand whose type the result has.

struct LinearAttentionRules {
  using Description = LinearAttentionDescription;
  using GpuLayout = LinearAttentionGpuLayout;

  static constexpr const char* kName = "LinearAttention";
  static constexpr const char* kSummary =
      "Queries read a decaying state that keys and values write: the gated delta rule, or "
      "Mamba-2's scan.";
  static constexpr std::array<ScanOperand, 5> kOperands = {
      {{"the tensor of queries", "b s h k"},
       {"the tensor of keys", "b s h k"},
       {"the tensor of values", "b s hg v"},
       {"the tensor of decays", "b s hg d", true},
       {"the tensor of rates", "b s hg", true}}};
  static constexpr int kResult = Description::kValues;

  static void Check(const std::vector<TensorType>& inputs) {
    const int64_t key_heads = inputs[Description::kQueries].shape[2];
    const int64_t heads = inputs[Description::kValues].shape[2];
    if (key_heads > 0 && heads % key_heads != 0)
      throw InputError("{} heads of values cannot share {} of queries evenly", heads, key_heads);
  }

  static std::vector<Factor> OwnFactors(const Description& sizes) {
    return {{"h", sizes.key_heads},
            {"g", sizes.group},
            {"k", sizes.key_width, kWhole},
            {"v", sizes.value_width},
            {"d", sizes.decays, kWhole}};
  }

  // Products of a chunk's rows, counted as if each were with the state.
  static Work WorkOf(const Description& sizes) {
    constexpr int64_t kChunk = GpuLayout::kChunk;
    const int64_t rows = std::min(kChunk, sizes.length);
    const double with_state = sizes.backward ? (sizes.delta ? 8 : 5) : (sizes.delta ? 3 : 2);
    const double within_chunk = sizes.backward ? (sizes.delta ? 11 : 5) : (sizes.delta ? 4 : 2);
    const double state = std::max<int64_t>(sizes.key_width * sizes.value_width, 1);
    const double each =
        with_state + within_chunk * rows * (sizes.key_width + sizes.value_width) / 2 / state;
    const double chunks = sizes.batch * sizes.heads() * CeilDiv(sizes.length, kChunk);
    const Work::Products products = {chunks * each, rows, sizes.value_width, sizes.key_width};
    return {.flops = 2 * products.count * products.m * products.n * products.k,
            .products = products};
  }

  static std::vector<Sample> Samples() {
    std::vector<Sample> samples;
    const auto add = [&](const Shape& keys, const Shape& values, int64_t decays, int delta,
                         bool has_documents) {
      const Shape heads(values.begin(), values.end() - 1);
      const Shape logs = {heads[0], heads[1], heads[2], decays};
      samples.push_back({{Floats(keys), Floats(keys, -0.7, 0.7), Floats(values),
                          Floats(logs, -1, 0), Floats(heads, 0, 1)},
                         {{"delta", delta}}});
      if (has_documents) samples.back().inputs.push_back(SampleStarts(keys[0], keys[1]));
    };
    add({2, 5, 2, 3}, {2, 5, 4, 2}, 1, 1, false);
    add({2, 7, 1, 2}, {2, 7, 3, 3}, 1, 0, true);
    add({1, 6, 2, 3}, {1, 6, 2, 2}, 3, 1, true);
    add({1, 3, 1, 2}, {1, 3, 2, 1}, 2, 0, false);
    return samples;
  }
};

struct SelectiveScanRules {
  using Description = SelectiveScanDescription;
  using GpuLayout = SelectiveScanGpuLayout;

  static constexpr const char* kName = "SelectiveScan";
  static constexpr const char* kSummary =
      "Mamba's scan, in which each state of each channel decays at a pace of its own.";
  static constexpr std::array<ScanOperand, 5> kOperands = {
      {{"the input", "b s c"},
       {"the tensor of steps", "b s c", true},
       {"the tensor of exponents", "c n", true},
       {"the tensor of writes", "b s n"},
       {"the tensor of reads", "b s n"}}};
  static constexpr int kResult = Description::kInput;

  static std::vector<Factor> OwnFactors(const Description& sizes) {
    return {{"c", sizes.channels}, {"n", sizes.states, kWhole}};
  }

  // Most of it is exponentials, which the gradient works out again.
  static Work WorkOf(const Description& sizes) {
    return {.flops =
                (sizes.backward ? 60.0 : 20.0) * sizes.tokens() * sizes.channels * sizes.states};
  }

  static std::vector<Sample> Samples() {
    return {{{Floats({2, 5, 3}), Floats({2, 5, 3}, 0, 1), Floats({3, 2}, -2, 0), Floats({2, 5, 2}),
              Floats({2, 5, 2})}},
            {{Floats({2, 7, 2}), Floats({2, 7, 2}, 0, 1), Floats({2, 3}, -2, 0), Floats({2, 7, 3}),
              Floats({2, 7, 3}), SampleStarts(2, 7)}}};
  }
};

struct CausalConvRules {
  using Description = CausalConvDescription;
  using GpuLayout = CausalConvGpuLayout;

  static constexpr const char* kName = "CausalConv";
  static constexpr const char* kSummary =
      "Convolves each channel with its own weights, over the latest tokens of the same document.";
  static constexpr std::array<ScanOperand, 2> kOperands = {
      {{"the input", "b s c"}, {"the weight", "c t"}}};
  static constexpr int kResult = Description::kInput;

  static std::vector<Factor> OwnFactors(const Description& sizes) {
    constexpr int64_t kMostDilation = 1 << 20;
    if (sizes.taps < 1) throw InputError("the weight has no taps");
    if (sizes.dilation < 1 || sizes.dilation > kMostDilation)
      throw InputError("the dilation is {}, not from 1 to {}", sizes.dilation, kMostDilation);
    return {{"c", sizes.channels}, {"t", sizes.taps, kWhole}};
  }

  static Work WorkOf(const Description& sizes) {
    return {.flops = (sizes.backward ? 4.0 : 2.0) * sizes.tokens() * sizes.channels * sizes.taps};
  }

  static std::vector<Sample> Samples() {
    return {{{Floats({2, 6, 5}), Floats({5, 4})}, {{"dilation", 1}}},
            {{Floats({3, 9, 2}), Floats({2, 3}), SampleStarts(3, 9)}, {{"dilation", 2}}},
            {{Floats({1, 2, 8}), Floats({8, 4}), SampleStarts(1, 2)}, {{"dilation", 1}}}};
  }
};

// `dims` as a ScanOperand has them.
Signature::Operand DimsOf(std::string_view dims, const std::vector<Factor>& factors) {
  Signature::Operand operand(1);
  for (const char letter : dims) {
    if (letter == ' ') {
      operand.emplace_back();
    } else {
      operand.back().push_back(std::ranges::find(factors, std::string(1, letter), &Factor::name) -
                               factors.begin());
    }
  }
  return operand;
}

Shape ShapeOf(const Signature::Operand& operand, const std::vector<Factor>& factors) {
  Shape shape(operand.size(), 1);
  for (size_t d = 0; d < operand.size(); ++d) {
    for (const int f : operand[d]) shape[d] *= factors[f].size;
  }
  return shape;
}

template <typename Rules>
class ScanInfo : public OpInfo {
 public:
  explicit ScanInfo(bool backward)
      : backward_(backward),
        summary_(backward ? fmt::format("The gradients of {}.", Rules::kName) : Rules::kSummary) {}

  static std::string GradientName() { return fmt::format("{}Grad", Rules::kName); }

  std::string_view Summary() const override { return summary_; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    const std::vector<ScanOperand> operands = InputsOf(std::ssize(inputs) > starts_input());
    ExpectCount(inputs, operands.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      ExpectRank(inputs[i], std::ranges::count(operands[i].dims, ' ') + 1, operands[i].role);
    ExpectFloat(inputs[0], operands[0].role);
    if constexpr (requires { Rules::Check(inputs); }) Rules::Check(inputs);
    const Signature signature = Factors({attributes, inputs});
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const DType floats = operands[i].is_wide ? AccumulatorOf(inputs[0].dtype) : inputs[0].dtype;
      ExpectType(inputs[i],
                 {i == starts_input() ? DType::kInt64 : floats,
                  ShapeOf(signature.inputs[i], signature.factors)},
                 operands[i].role);
    }
    if (!backward_) return {inputs[Rules::kResult]};
    return {inputs.begin(), inputs.begin() + kCount};
  }

  Signature Factors(const OpTypes& types) const override {
    const Description sizes(types, backward_);
    Signature signature;
    signature.Add("b", sizes.batch);
    signature.Add("s", sizes.length, kWhole);
    for (const Factor& factor : Rules::OwnFactors(sizes)) signature.factors.push_back(factor);
    for (const ScanOperand& operand : InputsOf(sizes.has_documents))
      signature.inputs.push_back(DimsOf(operand.dims, signature.factors));
    for (int i = 0; i < kCount; ++i) {
      if (backward_ || i == Rules::kResult) signature.outputs.push_back(signature.inputs[i]);
    }
    return signature;
  }

  // The gradient works the states out again, so only the operands are kept for it.
  std::vector<Value> Gradient(const Backward& backward) const override {
    if (backward_) return OpInfo::Gradient(backward);
    const Value dy = backward.output_gradients[0];
    std::vector<Value> inputs = backward.inputs;
    inputs.insert(inputs.begin() + kCount, dy);
    std::vector<Value> gradients =
        dy.builder().ApplyMany(GradientName(), inputs, backward.attributes);
    gradients.resize(backward.inputs.size());
    return gradients;
  }

  // What a GPU keeps in its workspace is written once and read once.
  Work WorkOf(const OpTypes& types) const override {
    Work work = Rules::WorkOf(Description(types, backward_));
    work.bytes = OperandBytes(types) + 2.0 * GpuScratchBytes(types);
    return work;
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    EvaluateScan(Description(call, backward_), inputs, outputs);
  }

  std::vector<Sample> Samples() const override {
    std::vector<Sample> samples = Rules::Samples();
    if (!backward_) return samples;
    for (Sample& sample : samples) {
      const Sample::Input dy = Floats(sample.inputs[Rules::kResult].type.shape);
      sample.inputs.insert(sample.inputs.begin() + kCount, dy);
    }
    return samples;
  }

  bool Differentiable(int input) const override { return input < kCount; }
  Autocast AutocastOf(const Attributes& attributes, int input) const override {
    return input < kCount && Rules::kOperands[input].is_wide ? Autocast::kHigh : Autocast::kLow;
  }
  int64_t GpuScratchBytes(const OpTypes& types) const override {
    return typename Rules::GpuLayout(Description(types, backward_)).bytes;
  }

 private:
  using Description = typename Rules::Description;
  static constexpr int kCount = Description::kOperands;

  int starts_input() const { return kCount + (backward_ ? 1 : 0); }

  std::vector<ScanOperand> InputsOf(bool has_documents) const {
    std::vector<ScanOperand> operands(Rules::kOperands.begin(), Rules::kOperands.end());
    if (backward_)
      operands.push_back({"the result's gradient", Rules::kOperands[Rules::kResult].dims});
    if (has_documents) operands.push_back(kDocumentStarts);
    return operands;
  }

  const bool backward_;
  const std::string summary_;
};

template <typename Rules>
bool RegisterScan() {
  using Info = ScanInfo<Rules>;
  return RegisterOp(Rules::kName, std::make_unique<Info>(false)) &&
         RegisterOp(Info::GradientName(), std::make_unique<Info>(true));
}

const bool kRegistered = RegisterScan<LinearAttentionRules>() &&
                         RegisterScan<SelectiveScanRules>() && RegisterScan<CausalConvRules>();

Value ApplyScan(std::string_view op, std::vector<Value> inputs, Value document_starts,
                Attributes attributes) {
  if (document_starts) inputs.push_back(document_starts);
  return inputs[0].builder().Apply(op, inputs, std::move(attributes));
}

}  // namespace

Value LinearAttention(Value query, Value key, Value value, const LinearAttentionOptions& options) {
  if (!options.log_decays || !options.rates)
    throw InputError("linear attention needs its decays and its rates");
  return ApplyScan(LinearAttentionRules::kName,
                   {query, key, value, options.log_decays, options.rates}, options.document_starts,
                   {{"delta", int64_t{options.delta}}});
}

Value SelectiveScan(Value x, Value steps, Value exponents, Value writes, Value reads,
                    Value document_starts) {
  return ApplyScan(SelectiveScanRules::kName, {x, steps, exponents, writes, reads}, document_starts,
                   {});
}

Value CausalConv(Value x, Value weight, int64_t dilation, Value document_starts) {
  return ApplyScan(CausalConvRules::kName, {x, weight}, document_starts, {{"dilation", dilation}});
}

}  // namespace partita
