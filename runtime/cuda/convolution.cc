#include "runtime/cuda/convolution.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "runtime/cuda/dnn_convolution.h"
#include "runtime/cuda/geometry.h"

namespace partita::cuda {
namespace {

using Result = ConvolutionShape::Result;

// A convolution as cuDNN is given it, whose x may be a padded copy of the operand.
struct Padded {
  ConvolutionShape shape;
  bool has_copy = false;
  UnitCopy copy;  // Into the padded x, or out of it if x is the result.
};

Padded Pad(const Call& call, Result result, const Shape& x, const Shape& w, const Shape& y) {
  ConvolutionShape shape = {.result = result,
                            .dtype = call.outputs[0].dtype,
                            .x = x,
                            .w = w,
                            .y = y,
                            .strides = call.attributes.Ints("strides"),
                            .dilations = call.attributes.Ints("dilations")};
  Shape corner(x.size());
  for (size_t d = 0; d < shape.strides.size(); ++d) {
    const int64_t before = call.attributes.Ints("pads_before")[d];
    const int64_t after = call.attributes.Ints("pads_after")[d];
    const int64_t native = std::min({before, after, shape.dilations[d] * (w[2 + d] - 1)});
    shape.pads.push_back(native);
    corner[2 + d] = before - native;
    shape.x[2 + d] += before + after - 2 * native;
  }
  StridedCopy copy = {.extents = x,
                      .source_strides = RowMajorStrides(x),
                      .target_strides = RowMajorStrides(shape.x)};
  for (size_t d = 0; d < x.size(); ++d) copy.target_offset += corner[d] * copy.target_strides[d];
  if (result == Result::kX) {
    std::swap(copy.source_offset, copy.target_offset);
    std::swap(copy.source_strides, copy.target_strides);
  }
  const bool has_copy = shape.x != x;
  if (shape.pads.size() == 1) {
    for (Shape* tensor : {&shape.x, &shape.w, &shape.y}) tensor->insert(tensor->begin() + 2, 1);
    for (Shape* steps : {&shape.strides, &shape.dilations}) steps->insert(steps->begin(), 1);
    shape.pads.insert(shape.pads.begin(), 0);
  }
  return {shape, has_copy, PlanCopy(copy, shape.dtype)};
}

Prepared Prepare(Device& device, const Padded& padded) {
  const DnnConvolution convolution(device.Dnn(), padded.shape);
  const int64_t count = NumElements(padded.shape.x);
  const int64_t copy_bytes = padded.has_copy ? Aligned(count * SizeOf(padded.shape.dtype)) : 0;
  const auto run = [=](const Operands& operands) {
    void* copy = operands.workspace;
    void* rest = static_cast<std::byte*>(copy) + copy_bytes;
    const void* first = operands.in[0].data;
    const void* second = operands.in[1].data;
    void* out = operands.out[0].data;
    const auto pad = [&](const void* x) -> const void* {
      if (!padded.has_copy) return x;
      LaunchFill(operands.stream, 0, {copy, padded.shape.dtype}, count);
      LaunchCopy(operands.stream, padded.copy, x, copy);
      return copy;
    };
    switch (padded.shape.result) {
      case Result::kY: return convolution.Run(pad(first), second, out, rest);
      case Result::kW: return convolution.Run(pad(second), out, first, rest);
      case Result::kX:
        convolution.Run(padded.has_copy ? copy : out, second, first, rest);
        if (padded.has_copy) LaunchCopy(operands.stream, padded.copy, copy, out);
    }
  };
  return {run, copy_bytes + convolution.WorkspaceBytes()};
}

}  // namespace

Prepared PrepareConv(Device& device, const Call& call) {
  return Prepare(device, Pad(call, Result::kY, call.inputs[0].shape, call.inputs[1].shape,
                             call.outputs[0].shape));
}

Prepared PrepareConvGradInput(Device& device, const Call& call) {
  return Prepare(device, Pad(call, Result::kX, call.outputs[0].shape, call.inputs[1].shape,
                             call.inputs[0].shape));
}

Prepared PrepareConvGradWeight(Device& device, const Call& call) {
  return Prepare(device, Pad(call, Result::kW, call.inputs[1].shape, call.outputs[0].shape,
                             call.inputs[0].shape));
}

}  // namespace partita::cuda
