#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/rows.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {

std::unique_ptr<Kernel> PrepareRotary(const Call& call, const Context& context) {
  const auto rows_of = [&](int input) {
    const Shape& shape = call.inputs[input].shape;
    return Shape(shape.begin(), shape.end() - 1);
  };
  const Walk<2> rows = BroadcastWalk<2>(rows_of(0), {rows_of(1), rows_of(2)});
  const int64_t width = call.inputs[0].shape.back();
  const Parallel parallel(context.threads, rows.size(), 2 * width);
  const DType dtype = call.inputs[0].dtype;
  const bool adjoint = call.attributes.Flag("adjoint");
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const simd::Rotation rotation{dtype, inputs[0],       inputs[1],       inputs[2], outputs[0],
                                  width, rows.steps()[0], rows.steps()[1], adjoint};
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      rows.ForRuns(begin, end, [&](int64_t first, const auto& tables, int64_t count) {
        simd::Rotary(rotation, first, tables[0], tables[1], count);
      });
    });
  });
}

}  // namespace partita::cpu
