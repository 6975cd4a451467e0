#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/rows.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

simd::Rotation RotationOf(const Call& call) {
  const TensorType& x = call.inputs[0];
  return {.dtype = x.dtype, .width = x.shape.back(), .adjoint = call.attributes.Flag("adjoint")};
}

}  // namespace

std::unique_ptr<Kernel> PrepareRotary(const Call& call, const Context& context) {
  const auto rows_of = [&](int input) {
    const Shape& shape = call.inputs[input].shape;
    return Shape(shape.begin(), shape.end() - 1);
  };
  const Walk<2> rows = BroadcastWalk<2>(rows_of(0), {rows_of(1), rows_of(2)});
  const simd::Rotation form = RotationOf(call);
  const Parallel parallel(context.threads, rows.size(), 2 * form.width);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    simd::Rotation rotation = form;
    rotation.x = inputs[0];
    rotation.y = outputs[0];
    rotation.cos = {inputs[1], form.dtype};
    rotation.sin = {inputs[2], form.dtype};
    rotation.cos_step = rows.steps()[0];
    rotation.sin_step = rows.steps()[1];
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      rows.ForRuns(begin, end, [&](int64_t first, const auto& tables, int64_t count) {
        simd::Rotary(rotation, first, tables[0], tables[1], count);
      });
    });
  });
}

// One row of each table is made for a token, and serves all its heads.
std::unique_ptr<Kernel> PrepareRotaryAt(const Call& call, const Context& context) {
  const Shape& shape = call.inputs[0].shape;
  const int64_t heads = shape[2];
  const int64_t positions = NumElements(call.inputs[1].shape);
  const auto amplitude = static_cast<float>(call.attributes.Float("amplitude"));
  const simd::Rotation form = RotationOf(call);
  const Parallel parallel(context.threads, shape[0] * shape[1], (2 * heads + 8) * form.width);
  WorkspaceLayout layout;
  const Slot<float> cosines = layout.Add<float>(form.width);
  const Slot<float> sines = layout.Add<float>(form.width);
  const auto run = [=](Inputs inputs, Outputs outputs, void* workspace) {
    parallel.ForShares([&](int64_t token, int worker) {
      void* const own = layout.OfWorker(workspace, worker);
      simd::RotaryTables(static_cast<const int64_t*>(inputs[1])[token % positions],
                         static_cast<const float*>(inputs[2]), amplitude, form.width / 2,
                         cosines.In(own), sines.In(own));
      simd::Rotation rotation = form;
      rotation.x = inputs[0];
      rotation.y = outputs[0];
      rotation.cos = {cosines.In(own)};
      rotation.sin = {sines.In(own)};
      simd::Rotary(rotation, token * heads, 0, 0, heads);
    });
  };
  return MakeKernel(parallel.workers() * layout.bytes(), run);
}

}  // namespace partita::cpu
