#include "tests/runtime/kernel_harness.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops_info/fused/aliasing.h"
#include "tests/runtime/experts_layer.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

constexpr int kGarbage = 0xFF;  // A NaN in every float type.
constexpr int64_t kGuardBytes = 256;

// Device memory, full of garbage, between two guards that no kernel may touch.
class Buffer {
 public:
  Buffer(Backend& backend, int64_t bytes)
      : backend_(&backend), bytes_(bytes), memory_(backend.Allocate(bytes + 2 * kGuardBytes)) {
    const std::string garbage(bytes + 2 * kGuardBytes, static_cast<char>(kGarbage));
    backend.Upload(garbage.data(), memory_.get(), garbage.size());
  }
  Buffer(Backend& backend, const Array& values) : Buffer(backend, values.bytes()) {
    backend.Upload(values.data(), data(), bytes_);
  }

  std::byte* data() const { return memory_.get() + kGuardBytes; }

  Array Read(const TensorType& type) const {
    ExpectGuards();
    Array values(type.dtype, type.shape);
    backend_->Download(data(), values.data(), bytes_);
    return values;
  }

  void ExpectGuards() const {
    std::string guards(2 * kGuardBytes, 0);
    backend_->Download(memory_.get(), guards.data(), kGuardBytes);
    backend_->Download(data() + bytes_, guards.data() + kGuardBytes, kGuardBytes);
    EXPECT_TRUE(guards == std::string(guards.size(), static_cast<char>(kGarbage)))
        << "the kernel wrote outside a buffer of " << bytes_ << " bytes";
  }

 private:
  Backend* backend_;
  int64_t bytes_;
  DeviceMemory memory_;
};

// `homes[i]` is the input whose buffer output i is, if any.
std::vector<Array> RunKernel(Backend& backend, Kernel& kernel, const std::vector<Array>& inputs,
                             const std::vector<TensorType>& output_types,
                             const std::vector<std::optional<int>>& homes, size_t visible_inputs) {
  std::vector<Buffer> buffers;
  std::vector<const void*> input_pointers;
  input_pointers.reserve(inputs.size());
  for (const Array& input : inputs)
    input_pointers.push_back(buffers.emplace_back(backend, input).data());
  input_pointers.resize(visible_inputs);
  std::vector<size_t> output_buffers;
  std::vector<void*> output_pointers;
  for (size_t i = 0; i < output_types.size(); ++i) {
    if (!homes[i])
      buffers.emplace_back(backend,
                           NumElements(output_types[i].shape) * SizeOf(output_types[i].dtype));
    output_buffers.push_back(homes[i].value_or(buffers.size() - 1));
    output_pointers.push_back(buffers[output_buffers[i]].data());
  }
  const Buffer workspace(backend, kernel.WorkspaceBytes());

  kernel.Run(input_pointers, output_pointers, workspace.data());
  backend.Synchronize();

  workspace.ExpectGuards();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (std::ranges::count(output_buffers, i) > 0) continue;
    EXPECT_TRUE(SameBits(buffers[i].Read({inputs[i].dtype(), inputs[i].shape()}), inputs[i]))
        << "the kernel changed input " << i;
  }
  std::vector<Array> outputs(output_types.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i] = buffers[output_buffers[i]].Read(output_types[i]);
  return outputs;
}

Array Garbage(const TensorType& type) {
  Array array(type.dtype, type.shape);
  std::memset(array.data(), kGarbage, array.bytes());
  return array;
}

std::vector<Array> RunMovement(Backend& backend, const Trial& trial, const Movement& movement) {
  std::vector<Array> outputs;
  for (const TensorType& type : trial.call.outputs) {
    Array& output = outputs.emplace_back(Garbage(type));
    if (!movement.zero_first) continue;
    output = RunOver(backend, *backend.PrepareFill(0, type.dtype, output.size()), {}, output);
  }
  for (const Movement::Part& part : movement.parts) {
    Array& output = outputs[part.output];
    output = RunOver(backend, *backend.PrepareCopy(part.copy, output.dtype()),
                     {trial.inputs[part.input]}, output);
  }
  return outputs;
}

// A product's factors may be rounded to the operands' type, and so may what passes from one
// operator to an addition that is fused with it.
bool MayRoundOnTheWay(const Call& call) {
  return InfoOf(call.op).WorkOf(call).products || call.op.starts_with("AddLayerNorm") ||
         call.op == "GatherGradInto" || (call.op == "NormStatistics" && call.inputs.size() == 2);
}

// The distance between neighbouring values, relative to the smaller, at its largest.
double SpacingOf(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-7;
  if (dtype == DType::kFloat16) return 0x1p-10;
  return dtype == DType::kFloat32 ? 0x1p-23 : 0x1p-52;
}

// An element may be off by one step of its own type, plus the rounding of the arithmetic before it.
// That is measured against the tensor's largest value, as sums cancel; samples are of order 1.
void ExpectClose(const Array& actual, const Array& expected, DType arithmetic, bool rounds) {
  if (!IsFloat(expected.dtype())) {
    EXPECT_TRUE(SameBits(actual, expected)) << ArraysNear(actual, expected, 0).message();
    return;
  }
  const std::vector<double> got = actual.ToDoubles();
  const std::vector<double> want = expected.ToDoubles();
  double scale = 0.25;
  for (const double value : want) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  const double spacing = SpacingOf(expected.dtype());
  const double slack =
      scale * (32 * SpacingOf(AccumulatorOf(arithmetic)) + (rounds ? SpacingOf(arithmetic) : 0));
  for (size_t i = 0; i < want.size(); ++i) {
    const bool close = std::isfinite(want[i])
                           ? std::abs(got[i] - want[i]) <= spacing * std::abs(want[i]) + slack
                           : got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]));
    if (close) continue;
    FAIL() << fmt::format("element {} of {} is {}, but the reference has {}", i,
                          ToString(expected.shape()), got[i], want[i]);
  }
}

// The narrowest float type among the operands.
DType ArithmeticOf(const Call& call) {
  DType narrowest = DType::kFloat64;
  // A product in FP8 may pass through bf16, where it is emulated.
  if (call.op == "Fp8MatMul") return DType::kBFloat16;
  for (const auto* types : {&call.inputs, &call.outputs}) {
    for (const TensorType& type : *types) narrowest = std::min(narrowest, type.dtype);
  }
  return narrowest;
}

// A span of each factor. The first input's first factor plays the batch.
std::vector<Span> RandomSpans(const Signature& signature, std::mt19937& random) {
  std::vector<Span> spans;
  for (const Factor& factor : signature.factors) {
    Span& span = spans.emplace_back(factor.size, 0, factor.size);
    if (factor.kind == FactorKind::kWhole) continue;
    // Up to half goes from each end, so large samples stay large.
    span.begin = random() % (factor.size / 2 + 1);
    span.size -= span.begin;
    span.size -= random() % (span.size / 2 + 1);
  }
  const Signature::Operand& first = signature.inputs[0];
  if (!first.empty() && !first[0].empty()) {
    spans[first[0][0]].is_batch = signature.factors[first[0][0]].kind == FactorKind::kSplittable;
  }
  return spans;
}

void ExpectTheSameInPlace(Backend& backend, const Trial& trial, const std::vector<Array>& actual) {
  const Call& call = trial.call;
  for (size_t i = 0; i < call.inputs.size() &&
                     std::ranges::none_of(HomesOf(call), &std::optional<int>::has_value);
       ++i) {
    for (size_t o = 0; o < call.outputs.size(); ++o) {
      if (!MayShareBuffer(call, i, o)) continue;
      EXPECT_TRUE(std::ranges::equal(actual, RunTrial(backend, trial, i, o), SameBits))
          << "the result changes when output " << o << " overwrites input " << i;
    }
  }
}

// Only the back end itself can make its private operands, so the trial of Experts tries all passes.
void ExpectLayerMatchesReference(Backend& backend, const Trial& forward) {
  const std::vector<LayerResult> expected = RunExpertsLayer(
      forward, [](const Trial& trial) { return EvaluateReference(trial.call, trial.inputs); });
  const std::vector<LayerResult> actual = RunExpertsLayer(forward, [&](const Trial& trial) {
    std::vector<Array> outputs = RunTrial(backend, trial);
    ExpectTheSameInPlace(backend, trial, outputs);
    return outputs;
  });
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto& [call, output, values] = expected[i];
    SCOPED_TRACE(fmt::format("output {} of {}", output, Describe(call)));
    ExpectClose(actual[i].values, values, ArithmeticOf(call), /*rounds=*/true);
  }
}

}  // namespace

Trial MakeTrial(const std::string& op, const Attributes& attributes, std::vector<Array> inputs) {
  OpTypes types{.attributes = attributes};
  for (const Array& input : inputs) types.inputs.push_back({input.dtype(), input.shape()});
  types.outputs = InfoOf(op).Infer(attributes, types.inputs);
  return {WholeCall(op, types), std::move(inputs)};
}

std::optional<Trial> DrawTrial(const std::string& op, const Sample& sample, DType dtype,
                               bool sharded, std::mt19937& random) {
  const std::optional<Sample> typed =
      dtype == DType::kFloat32 ? sample : WithFloatType(op, sample, dtype);
  if (!typed) return std::nullopt;
  Trial whole{CallOf(op, *typed), RandomInputs(op, *typed, random())};
  if (!sharded) return whole;
  const Call local = LocalCall(whole.call, RandomSpans(InfoOf(op).Factors(whole.call), random));
  return Trial{local, LocalInputs(local, whole.inputs)};
}

std::vector<Array> RunTrial(Backend& backend, const Trial& trial, std::optional<int> overwritten,
                            int by_output) {
  const Call& call = trial.call;
  if (const std::optional<Movement> movement = InfoOf(call.op).Moves(call)) {
    return RunMovement(backend, trial, *movement);
  }
  std::vector<std::optional<int>> homes = HomesOf(call);
  if (overwritten) homes[by_output] = overwritten;
  const std::unique_ptr<Kernel> kernel = backend.Prepare(call);
  const auto run = [&] {
    return RunKernel(backend, *kernel, trial.inputs, call.outputs, homes, trial.inputs.size());
  };
  std::vector<Array> outputs = run();
  EXPECT_TRUE(std::ranges::equal(outputs, run(), SameBits)) << "a second run gave other bits";
  return outputs;
}

Array RunOver(Backend& backend, Kernel& kernel, const std::vector<Array>& inputs,
              const Array& target) {
  std::vector<Array> buffers = inputs;
  buffers.push_back(target);
  return RunKernel(backend, kernel, buffers, {{target.dtype(), target.shape()}}, {inputs.size()},
                   inputs.size())[0];
}

void ExpectMatchesReference(Backend& backend, const Trial& trial) {
  const Call& call = trial.call;
  SCOPED_TRACE(Describe(call));
  if (InfoOf(call.op).Family() == KernelFamily::kExperts) {
    if (call.op == "Experts") ExpectLayerMatchesReference(backend, trial);
    return;
  }
  const std::vector<Array> expected = EvaluateReference(call, trial.inputs);
  const std::vector<Array> actual = RunTrial(backend, trial);
  for (size_t i = 0; i < expected.size(); ++i) {
    SCOPED_TRACE(fmt::format("output {}", i));
    ExpectClose(actual[i], expected[i], ArithmeticOf(call), MayRoundOnTheWay(call));
  }
  ExpectTheSameInPlace(backend, trial, actual);
}

bool SameBits(const Array& a, const Array& b) {
  return a.bytes() == b.bytes() && std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

}  // namespace partita
