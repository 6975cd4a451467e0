#include "runtime/cuda/convolution.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include "program/gpu/convolution_layout.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/tuning.h"

namespace partita::cuda {
namespace {

using Result = ConvolutionShape::Result;

constexpr size_t kMostEngines = 6;

Shape ChannelsSecond(Shape shape) {
  std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

DnnConvolution Choose(Device& device, const ConvolutionShape& shape) {
  const std::vector<DnnConvolution> engines =
      DnnConvolution::Candidates({device.Dnn()}, shape, shape.may_vary ? kMostEngines : 1);
  const int64_t workspace_bytes =
      std::ranges::max(engines, {}, &DnnConvolution::WorkspaceBytes).WorkspaceBytes();
  if (workspace_bytes > shape.workspace_budget) {
    device.cache().Warn(fmt::format(
        "cuDNN needs {} bytes more than were predicted for a convolution of {} with {}",
        workspace_bytes - shape.workspace_budget, ToString(shape.x), ToString(shape.w)));
  }
  const auto run = [&](int candidate, std::span<void* const> at, void* workspace) {
    engines[candidate].Run(at[0], at[1], at[2], workspace);
  };
  return engines[Fastest(
      device, {.problem = fmt::format("cuDNN {}: {}", cudnnGetVersion(), shape.ToString()),
               .multiplications = 1.0 * NumElements(shape.y) * NumElements(shape.w) / shape.w[0],
               .candidates = static_cast<int>(engines.size()),
               .operands = {{shape.dtype, shape.x}, {shape.dtype, shape.w}, {shape.dtype, shape.y}},
               .workspace_bytes = workspace_bytes,
               .run = run})];
}

// Into the workspace for an input, and out of it for the result.
struct Restaging {
  UnitCopy copy;
  int64_t offset = 0;
  int64_t zeros = 0;  // The elements to clear first.
  bool is_result = false;
};

std::optional<Restaging> RestagingOf(const std::optional<ConvolutionLayout::Staged>& staged,
                                     DType dtype, bool is_result) {
  if (!staged) return std::nullopt;
  StridedCopy copy = staged->copy;
  if (is_result) copy = Reversed(copy);
  const bool clears = !is_result && staged->elements > NumElements(copy.extents);
  return Restaging{PlanCopy(copy, dtype), staged->offset, clears ? staged->elements : 0, is_result};
}

}  // namespace

ConvolutionShape ConvolutionOf(const Call& call) {
  const ConvolutionLayout layout(call);
  ConvolutionShape shape = {.result = call.op == "Conv"            ? Result::kY
                                      : call.op == "ConvGradInput" ? Result::kX
                                                                   : Result::kW,
                            .dtype = call.outputs[0].dtype,
                            .x = ChannelsSecond(layout.x),
                            .w = layout.w,
                            .y = ChannelsSecond(layout.y),
                            .strides = call.attributes.Ints("strides"),
                            .dilations = call.attributes.Ints("dilations"),
                            .pads = layout.pads,
                            .tf32 = call.attributes.Flag("tf32"),
                            .may_vary = call.attributes.Flag("may_vary"),
                            .workspace_budget = layout.library_bytes};
  if (shape.pads.size() == 1) {
    for (Shape* tensor : {&shape.x, &shape.w, &shape.y}) tensor->insert(tensor->begin() + 2, 1);
    for (Shape* steps : {&shape.strides, &shape.dilations}) steps->insert(steps->begin(), 1);
    shape.pads.insert(shape.pads.begin(), 0);
  }
  return shape;
}

Prepared PrepareConvolution(Device& device, const Call& call) {
  const ConvolutionLayout layout(call);
  const ConvolutionShape shape = ConvolutionOf(call);
  const auto engine = device.cache().Share<DnnConvolution>("convolution " + shape.ToString(), [&] {
    return std::make_shared<DnnConvolution>(Choose(device, shape));
  });
  const std::array restagings = {
      RestagingOf(layout.staged_x, shape.dtype, shape.result == Result::kX),
      RestagingOf(layout.staged_w, shape.dtype, shape.result == Result::kW)};
  const auto run = [engine, restagings, result = shape.result, dtype = shape.dtype,
                    staged_bytes = layout.staged_bytes](const Operands& operands) {
    auto* workspace = static_cast<std::byte*>(operands.workspace);
    const void* first = operands.in[0].data;
    const void* second = operands.in[1].data;
    void* out = operands.out[0].data;
    using Places = std::array<const void*, 3>;  // Of x, w and y.
    Places at = result == Result::kY   ? Places{first, second, out}
                : result == Result::kX ? Places{out, second, first}
                                       : Places{second, out, first};
    for (size_t i = 0; i < restagings.size(); ++i) {
      if (!restagings[i]) continue;
      const auto& [copy, offset, zeros, is_result] = *restagings[i];
      if (zeros > 0) LaunchFill(operands.stream, 0, {workspace + offset, dtype}, zeros);
      if (!is_result) LaunchCopy(operands.stream, copy, at[i], workspace + offset);
      at[i] = workspace + offset;
    }
    engine->Run(at[0], at[1], at[2], workspace + staged_bytes);
    for (const std::optional<Restaging>& restaging : restagings) {
      if (!restaging || !restaging->is_result) continue;
      LaunchCopy(operands.stream, restaging->copy, workspace + restaging->offset, out);
    }
  };
  return {run, layout.staged_bytes + engine->WorkspaceBytes()};
}

}  // namespace partita::cuda
