#include "program/gpu/convolution_layout.h"

#include <algorithm>

#include "graph/arithmetic.h"
#include "ops_info/op_names.h"
#include "program/gpu/workspace.h"

namespace partita {
namespace {

// Tensor cores take channels 16 bytes at a time, so engines make padded copies of other counts.
int64_t PaddedCopyBytes(const Shape& shape, DType dtype) {
  constexpr int64_t kAlignment = 16;
  const int64_t row_bytes = shape.back() * SizeOf(dtype);
  if (row_bytes % kAlignment == 0) return 0;
  return NumElements(shape) / shape.back() * RoundUp(row_bytes, kAlignment);
}

}  // namespace

ConvolutionLayout::ConvolutionLayout(const Call& call) {
  const DType dtype = call.outputs[0].dtype;
  const Shape& result = call.outputs[0].shape;
  const bool forward = call.op == ops::kConv;
  const bool of_weight = call.op == ops::kConvGradWeight;
  const Shape& own_x = forward ? call.inputs[0].shape : of_weight ? call.inputs[1].shape : result;
  x = own_x;
  w = of_weight ? result : call.inputs[1].shape;
  y = forward ? result : call.inputs[0].shape;
  const auto stage = [&](const StridedCopy& copy, int64_t elements) {
    const Staged staged = {copy, staged_bytes, elements};
    staged_bytes += RoundUp(elements * SizeOf(dtype), kOperandAlignment);
    return staged;
  };

  Shape corner(x.size());
  for (size_t d = 0; d + 2 < x.size(); ++d) {
    const int64_t before = call.attributes.Ints("pads_before")[d];
    const int64_t after = call.attributes.Ints("pads_after")[d];
    const int64_t reach = call.attributes.Ints("dilations")[d] * (w[2 + d] - 1);
    pads.push_back(std::min({before, after, reach}));
    corner[1 + d] = before - pads[d];
    x[1 + d] += before + after - 2 * pads[d];
  }
  if (x != own_x) {
    StridedCopy copy = {.extents = own_x,
                        .source_strides = RowMajorStrides(own_x),
                        .target_strides = RowMajorStrides(x)};
    for (size_t d = 0; d < x.size(); ++d) copy.target_offset += corner[d] * copy.target_strides[d];
    staged_x = stage(copy, NumElements(x));
  }

  const int64_t channels = w[1];
  const int64_t taps = NumElements(w) / w[0] / channels;
  if (channels > 1 && taps > 1) {
    staged_w = stage({.extents = {w[0], channels, taps},
                      .source_strides = {channels * taps, taps, 1},
                      .target_strides = {channels * taps, 1, channels}},
                     NumElements(w));
  }
  library_bytes =
      AlgorithmWorkspaceBytes(call) + PaddedCopyBytes(x, dtype) + PaddedCopyBytes(y, dtype);
  // In float32 they work on copies too: with the channels first, or on Ampere for TF32.
  if (dtype == DType::kFloat32) {
    library_bytes += (NumElements(x) + NumElements(w) + NumElements(y)) * SizeOf(dtype);
  }
}

}  // namespace partita
