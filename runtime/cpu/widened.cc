#include <algorithm>
#include <array>
#include <vector>

#include "graph/error.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

constexpr size_t kMaxOperands = 32;

// An operand of 16-bit floats, and its f32 twin in the workspace.
struct Twin {
  size_t operand;
  DType dtype;
  Slot<float> slot;
  Parallel parallel;

  void Convert(simd::ConstFloats from, simd::Floats to) const {
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      simd::Convert(from + begin, to + begin, end - begin, 1);
    });
  }
};

std::vector<Twin> Widen(std::vector<TensorType>& types, WorkspaceLayout& layout, int threads) {
  PARTITA_CHECK(types.size() <= kMaxOperands);
  std::vector<Twin> twins;
  for (size_t i = 0; i < types.size(); ++i) {
    if (!IsHalf(types[i].dtype)) continue;
    const int64_t size = NumElements(types[i].shape);
    twins.push_back({i, std::exchange(types[i].dtype, DType::kFloat32), layout.Add<float>(size),
                     Parallel(threads, size, 1)});
  }
  return twins;
}

}  // namespace

std::unique_ptr<Kernel> PrepareWidened(PrepareFunction* prepare, const Call& call,
                                       const Context& context) {
  Call wide = call;
  WorkspaceLayout layout;
  const std::vector<Twin> input_twins = Widen(wide.inputs, layout, context.threads);
  const std::vector<Twin> output_twins = Widen(wide.outputs, layout, context.threads);
  const std::shared_ptr<Kernel> kernel = prepare(wide, context);
  const auto inner = layout.Add<std::byte>(kernel->WorkspaceBytes());
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    std::array<const void*, kMaxOperands> wide_inputs;
    std::array<void*, kMaxOperands> wide_outputs;
    std::ranges::copy(inputs, wide_inputs.begin());
    std::ranges::copy(outputs, wide_outputs.begin());
    for (const Twin& twin : input_twins) {
      twin.Convert({inputs[twin.operand], twin.dtype}, {twin.slot.In(workspace)});
      wide_inputs[twin.operand] = twin.slot.In(workspace);
    }
    for (const Twin& twin : output_twins) wide_outputs[twin.operand] = twin.slot.In(workspace);
    kernel->Run({wide_inputs.data(), inputs.size()}, {wide_outputs.data(), outputs.size()},
                inner.In(workspace));
    for (const Twin& twin : output_twins) {
      twin.Convert({twin.slot.In(workspace)}, {outputs[twin.operand], twin.dtype});
    }
  });
}

}  // namespace partita::cpu
