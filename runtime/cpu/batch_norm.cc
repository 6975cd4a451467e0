#include <algorithm>
#include <array>
#include <cmath>

#include "graph/arithmetic.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/map.h"

namespace partita::cpu {
namespace {

// A vectorised function of `kImages` tensors and then of `kVectors` vectors over their channels.
// The vectors are repeated in the workspace, so that few channels still make long runs.
template <size_t kImages, size_t kVectors>
class ChannelMap {
 public:
  ChannelMap(simd::Map map, const TensorType& x, int threads)
      : map_(map),
        dtype_(x.dtype),
        size_(NumElements(x.shape)),
        channels_(x.shape.back()),
        run_(std::min(size_, RoundUp(kLeastRun, channels_))),
        parallel_(threads, CeilDiv(size_, run_), kImages * run_) {}

  int64_t workspace_bytes() const { return kVectors * run_ * sizeof(float); }

  // `values(channel)` gives an element of each vector.
  void Run(Inputs images, const auto& values, void* output, void* workspace) const {
    auto* const vectors = static_cast<float*>(workspace);
    for (int64_t c = 0; c < channels_; ++c) {
      const std::array<float, kVectors> column = values(c);
      for (size_t v = 0; v < kVectors; ++v) {
        for (int64_t i = c; i < run_; i += channels_) vectors[v * run_ + i] = column[v];
      }
    }
    parallel_.ForEach([&](int64_t item) {
      const int64_t first = item * run_;
      std::array<simd::Source, kImages + kVectors> sources;
      for (size_t i = 0; i < kImages; ++i)
        sources[i] = {simd::ConstFloats{images[i], dtype_} + first};
      for (size_t v = 0; v < kVectors; ++v) sources[kImages + v] = {{vectors + v * run_}};
      map_(sources.data(), simd::Floats{output, dtype_} + first, std::min(run_, size_ - first));
    });
  }

 private:
  static constexpr int64_t kLeastRun = 1024;

  simd::Map map_;
  DType dtype_;
  int64_t size_;
  int64_t channels_;
  int64_t run_;
  Parallel parallel_;
};

float At(const void* vector, int64_t channel) { return static_cast<const float*>(vector)[channel]; }

}  // namespace

std::unique_ptr<Kernel> PrepareBatchNorm(const Call& call, const Context& context) {
  const ChannelMap<1, 3> map(simd::NormalizeMap(), call.inputs[0], context.threads);
  const float epsilon = call.attributes.Float("epsilon");
  return MakeKernel(map.workspace_bytes(), [=](Inputs in, Outputs outputs, void* workspace) {
    const auto values = [&](int64_t c) {
      return std::array{At(in[3], c), At(in[1], c) / std::sqrt(At(in[4], c) + epsilon),
                        At(in[2], c)};
    };
    map.Run(in, values, outputs[0], workspace);
  });
}

std::unique_ptr<Kernel> PrepareBatchNormGrad(const Call& call, const Context& context) {
  const ChannelMap<2, 4> map(simd::NormalizeGradMap(), call.inputs[0], context.threads);
  return MakeKernel(map.workspace_bytes(), [=](Inputs in, Outputs outputs, void* workspace) {
    const auto values = [&](int64_t c) {
      return std::array{At(in[2], c), At(in[3], c), At(in[4], c), At(in[5], c)};
    };
    map.Run(in, values, outputs[0], workspace);
  });
}

}  // namespace partita::cpu
