#include <cmath>

#include "runtime/cpu/broadcast_map.h"
#include "runtime/cpu/kernels.h"

namespace partita::cpu {
namespace {

// The shape in which a vector of channels broadcasts to `x`.
Shape ChannelShape(const Shape& x) {
  Shape shape(x.size(), 1);
  shape.back() = x.back();
  return shape;
}

}  // namespace

std::unique_ptr<Kernel> PrepareBatchNorm(const Call& call, const Context& context) {
  const Shape& x = call.inputs[0].shape;
  const Shape vector = ChannelShape(x);
  const BroadcastMap<4> map(simd::NormalizeMap(), x, {x, vector, vector, vector}, context.threads);
  const DType dtype = call.inputs[0].dtype;
  const float epsilon = call.attributes.Float("epsilon");
  const int64_t channels = x.back();
  return MakeKernel(channels * sizeof(float), [=](Inputs inputs, Outputs outputs, void* workspace) {
    const auto* scale = static_cast<const float*>(inputs[1]);
    const auto* variance = static_cast<const float*>(inputs[4]);
    auto* factors = static_cast<float*>(workspace);
    for (int64_t c = 0; c < channels; ++c) factors[c] = scale[c] / std::sqrt(variance[c] + epsilon);
    map.Run({{{inputs[0], dtype}, {inputs[3]}, {factors}, {inputs[2]}}}, {outputs[0], dtype});
  });
}

std::unique_ptr<Kernel> PrepareBatchNormGrad(const Call& call, const Context& context) {
  const Shape& x = call.inputs[0].shape;
  const Shape vector = ChannelShape(x);
  const BroadcastMap<6> map(simd::NormalizeGradMap(), x, {x, x, vector, vector, vector, vector},
                            context.threads);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel([=](Inputs in, Outputs outputs) {
    map.Run({{{in[0], dtype}, {in[1], dtype}, {in[2]}, {in[3]}, {in[4]}, {in[5]}}},
            {outputs[0], dtype});
  });
}

}  // namespace partita::cpu
