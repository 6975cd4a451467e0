#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/random.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {

std::unique_ptr<Kernel> PrepareDropout(const Call& call, const Context& context) {
  // The copy that would take the shard out of the whole tensor reads it at its global indices.
  const Shard& shard = call.input_shards[0];
  const StridedCopy indices = CopyOut(shard);
  const int64_t row_stride = CopyOut(shard.AtRow(1)).source_offset - indices.source_offset;
  const Walk<1> walk(indices.extents, {indices.source_strides});
  const Parallel parallel(context.threads, walk.size(), 4);
  const DType dtype = call.inputs[0].dtype;
  const uint64_t stream = call.attributes.Int("stream");
  const double rate = call.attributes.Float("rate");
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto* key = static_cast<const uint64_t*>(inputs[1]);
    const simd::DropoutMask mask{key[0], key[1], stream, rate};
    const uint64_t first = indices.source_offset + key[2] * row_stride;
    const simd::ConstFloats x{inputs[0], dtype};
    const simd::Floats y{outputs[0], dtype};
    const int64_t step = walk.steps()[0];
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      walk.ForRuns(begin, end, [&](int64_t at, const auto& offsets, int64_t count) {
        const int64_t neighbours = step == 1 ? count : 1;
        for (int64_t i = 0; i < count; i += neighbours) {
          simd::Drop(mask, first + offsets[0] + i * step, x + (at + i), y + (at + i), neighbours);
        }
      });
    });
  });
}

}  // namespace partita::cpu
