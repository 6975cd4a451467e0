#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/switch_value.h"

namespace partita::cuda {

void LaunchSetSwitch(cudaStream_t stream, cudaGraphConditionalHandle handle, const int64_t* count,
                     SwitchRule rule) {
  ThreadForEach(stream, 1, [=] __device__(int64_t) {
    const int64_t share = *count - rule.first;
    // A value that names no body runs none.
    const int64_t body =
        share > 0 ? scalar::Min<int64_t>((share - 1) / rule.grain, rule.bodies - 1) : rule.bodies;
    cudaGraphSetConditional(handle, static_cast<unsigned>(body));
  });
}

}  // namespace partita::cuda
