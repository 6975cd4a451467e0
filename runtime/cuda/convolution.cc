#include "runtime/cuda/convolution.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "runtime/cuda/dnn_convolution.h"
#include "runtime/cuda/geometry.h"

namespace partita::cuda {
namespace {

using Result = ConvolutionShape::Result;

// A convolution as cuDNN is given it: x and y are copies with channels first, and x is padded.
struct Padded {
  ConvolutionShape shape;
  UnitCopy x_copy, y_copy;  // From the operand, or to it if it is the result.
};

Shape ChannelsFirst(Shape dims) {
  std::rotate(dims.begin() + 1, dims.end() - 1, dims.end());
  return dims;
}

UnitCopy ImageCopy(const Shape& image, const Shape& padded, const Shape& corner, bool is_result,
                   DType dtype) {
  StridedCopy copy = {.extents = ChannelsFirst(image),
                      .source_strides = ChannelsFirst(RowMajorStrides(image)),
                      .target_strides = RowMajorStrides(padded)};
  for (size_t d = 0; d < image.size(); ++d) copy.target_offset += corner[d] * copy.target_strides[d];
  if (is_result) {
    std::swap(copy.source_offset, copy.target_offset);
    std::swap(copy.source_strides, copy.target_strides);
  }
  return PlanCopy(copy, dtype);
}

Padded Pad(const Call& call, Result result, const Shape& x, const Shape& w, const Shape& y) {
  ConvolutionShape shape = {.result = result,
                            .dtype = call.outputs[0].dtype,
                            .x = ChannelsFirst(x),
                            .w = w,
                            .y = ChannelsFirst(y),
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
  const UnitCopy x_copy = ImageCopy(x, shape.x, corner, result == Result::kX, shape.dtype);
  const UnitCopy y_copy = ImageCopy(y, shape.y, Shape(y.size()), result == Result::kY, shape.dtype);
  if (shape.pads.size() == 1) {
    for (Shape* tensor : {&shape.x, &shape.w, &shape.y}) tensor->insert(tensor->begin() + 2, 1);
    for (Shape* steps : {&shape.strides, &shape.dilations}) steps->insert(steps->begin(), 1);
    shape.pads.insert(shape.pads.begin(), 0);
  }
  return {shape, x_copy, y_copy};
}

Prepared Prepare(Device& device, const Padded& padded) {
  const DnnConvolution convolution(device.Dnn(), padded.shape);
  const int64_t count = NumElements(padded.shape.x);
  const int64_t x_bytes = Aligned(count * SizeOf(padded.shape.dtype));
  const int64_t y_bytes = Aligned(NumElements(padded.shape.y) * SizeOf(padded.shape.dtype));
  const auto run = [=](const Operands& operands) {
    auto* x = static_cast<std::byte*>(operands.workspace);
    std::byte* y = x + x_bytes;
    const Result result = padded.shape.result;
    void* out = operands.out[0].data;
    if (result != Result::kX) {
      LaunchFill(operands.stream, 0, {x, padded.shape.dtype}, count);
      LaunchCopy(operands.stream, padded.x_copy, operands.in[result == Result::kW ? 1 : 0].data, x);
    }
    if (result != Result::kY) LaunchCopy(operands.stream, padded.y_copy, operands.in[0].data, y);
    convolution.Run(x, result == Result::kW ? out : operands.in[1].data, y, y + y_bytes);
    if (result == Result::kX) LaunchCopy(operands.stream, padded.x_copy, x, out);
    if (result == Result::kY) LaunchCopy(operands.stream, padded.y_copy, y, out);
  };
  return {run, x_bytes + y_bytes + convolution.WorkspaceBytes()};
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
