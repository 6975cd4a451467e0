// A task is a band of channels in one row. Its gradient first finds the state before each chunk of
// tokens, and then goes back through the chunks.

#include <algorithm>

#include "ops_info/scan_description.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/recurrent.h"
#include "runtime/cpu/simd/channels.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

using enum SelectiveScanDescription::Operand;

constexpr int64_t kBand = 64;
constexpr int64_t kChunk = simd::ScanChunk::kMostTokens;

class SelectiveScanKernel final : public Kernel {
 public:
  SelectiveScanKernel(const Call& call, const Context& context, bool backward)
      : sizes_(call, backward),
        dtype_(call.inputs[0].dtype),
        threads_(context.threads),
        bands_(CeilDiv(sizes_.channels, kBand)),
        chunks_(CeilDiv(sizes_.length, kChunk)),
        state_floats_(sizes_.states * kBand),
        parallel_(threads_, sizes_.batch * bands_, 4 * sizes_.length * state_floats_) {
    exponents_ = own_.Add<float>(state_floats_);
    writes_ = own_.Add<float>(kChunk * sizes_.states);
    reads_ = own_.Add<float>(kChunk * sizes_.states);
    states_ = own_.Add<float>((backward ? chunks_ : 1) * state_floats_);
    if (backward) {
      sums_ = own_.Add<float>(2 * state_floats_);
      scratch_ = own_.Add<float>(simd::ScanScratchFloats(sizes_.states));
    }
    shared_.Add<std::byte>(parallel_.workers() * own_.bytes());
    if (backward) {
      exponent_parts_ = shared_.Add<float>(sizes_.batch * sizes_.channels * sizes_.states);
      write_parts_ = shared_.Add<float>(bands_ * sizes_.tokens() * sizes_.states);
      read_parts_ = shared_.Add<float>(bands_ * sizes_.tokens() * sizes_.states);
    }
  }

  int64_t WorkspaceBytes() const override { return shared_.bytes(); }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    parallel_.ForTasks([&](int64_t index, int worker) {
      const int64_t first = index % bands_ * kBand;
      const Task task = {inputs,
                         outputs,
                         workspace,
                         own_.OfWorker(workspace, worker),
                         index / bands_,
                         first,
                         std::min(kBand, sizes_.channels - first)};
      Advance(task);
      if (sizes_.backward) Retreat(task);
    });
    if (!sizes_.backward) return;
    const int64_t size = sizes_.tokens() * sizes_.states;
    SumParts(exponent_parts_.In(workspace), sizes_.batch, sizes_.channels * sizes_.states,
             {outputs[kExponents]}, threads_);
    SumParts(write_parts_.In(workspace), bands_, size, {outputs[kWrites], dtype_}, threads_);
    SumParts(read_parts_.In(workspace), bands_, size, {outputs[kReads], dtype_}, threads_);
  }

 private:
  struct Task {
    Inputs inputs;
    Outputs outputs;
    void* shared;
    void* own;
    int64_t row;
    int64_t first_channel;
    int64_t channels;
  };

  int64_t FirstToken(const Task& task, int64_t chunk) const {
    return task.row * sizes_.length + chunk * kChunk;
  }
  // In what is shaped as the input.
  int64_t PlaceOf(const Task& task, int64_t chunk) const {
    return FirstToken(task, chunk) * sizes_.channels + task.first_channel;
  }
  simd::Tile StateBefore(const Task& task, int64_t chunk) const {
    return {states_.In(task.own) + (sizes_.backward ? chunk * state_floats_ : 0), kBand};
  }

  simd::ScanChunk LoadChunk(const Task& task, int64_t index) const {
    const int64_t token = FirstToken(task, index);
    const int64_t at = PlaceOf(task, index);
    simd::ScanChunk chunk = {.tokens = std::min(kChunk, sizes_.length - index * kChunk),
                             .channels = task.channels,
                             .states = sizes_.states,
                             .stride = sizes_.channels,
                             .x = simd::ConstFloats{task.inputs[kInput], dtype_} + at,
                             .steps = static_cast<const float*>(task.inputs[kSteps]) + at,
                             .exponents = {exponents_.In(task.own), kBand},
                             .writes = writes_.In(task.own),
                             .reads = reads_.In(task.own)};
    for (const auto& [input, slot] : {std::pair{kWrites, writes_}, std::pair{kReads, reads_}}) {
      simd::Convert(simd::ConstFloats{task.inputs[input], dtype_} + token * sizes_.states,
                    {slot.In(task.own)}, chunk.tokens * sizes_.states, 1);
    }
    const TokenLinks links = sizes_.LinksOf(task.inputs.data());
    for (int64_t t = 0; t < chunk.tokens; ++t) chunk.follows[t] = links.Follows(token + t);
    return chunk;
  }

  void Advance(const Task& task) const {
    std::fill_n(exponents_.In(task.own), state_floats_, 0.0F);
    std::fill_n(states_.In(task.own), state_floats_, 0.0F);
    simd::TransposeFloats(
        simd::ConstFloats{task.inputs[kExponents]} + task.first_channel * sizes_.states,
        {exponents_.In(task.own)}, {task.channels, sizes_.states, sizes_.states, kBand});
    for (int64_t i = 0; i < (sizes_.backward ? chunks_ - 1 : chunks_); ++i) {
      const simd::Floats y = sizes_.backward
                                 ? simd::Floats()
                                 : simd::Floats{task.outputs[0], dtype_} + PlaceOf(task, i);
      simd::AdvanceScan(LoadChunk(task, i), StateBefore(task, i), StateBefore(task, i + 1), y);
    }
  }

  void Retreat(const Task& task) const {
    const simd::Tile of_state = {sums_.In(task.own), kBand};
    const simd::Tile of_exponents = of_state.From(sizes_.states);
    std::fill_n(of_state.data, 2 * state_floats_, 0.0F);
    for (int64_t i = chunks_ - 1; i >= 0; --i) {
      const int64_t at = PlaceOf(task, i);
      const int64_t part =
          (task.first_channel / kBand * sizes_.tokens() + FirstToken(task, i)) * sizes_.states;
      simd::BackpropagateScan(
          LoadChunk(task, i), StateBefore(task, i),
          {.y = simd::ConstFloats{task.inputs[sizes_.result_gradient_input()], dtype_} + at,
           .state = of_state,
           .exponents = of_exponents,
           .x = simd::Floats{task.outputs[kInput], dtype_} + at,
           .steps = static_cast<float*>(task.outputs[kSteps]) + at,
           .writes = write_parts_.In(task.shared) + part,
           .reads = read_parts_.In(task.shared) + part},
          scratch_.In(task.own));
    }
    const int64_t part = (task.row * sizes_.channels + task.first_channel) * sizes_.states;
    simd::TransposeFloats({of_exponents.data}, {exponent_parts_.In(task.shared) + part},
                          {sizes_.states, task.channels, kBand, sizes_.states});
  }

  const SelectiveScanDescription sizes_;
  const DType dtype_;
  const int threads_;
  const int64_t bands_;
  const int64_t chunks_;
  const int64_t state_floats_;
  const Parallel parallel_;
  WorkspaceLayout own_;  // Each worker's, at the start of `shared_`.
  WorkspaceLayout shared_;
  Slot<float> exponents_, writes_, reads_, states_, sums_, scratch_;
  Slot<float> exponent_parts_, write_parts_, read_parts_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareSelectiveScan(const Call& call, const Context& context) {
  return std::make_unique<SelectiveScanKernel>(call, context, /*backward=*/false);
}

std::unique_ptr<Kernel> PrepareSelectiveScanGrad(const Call& call, const Context& context) {
  return std::make_unique<SelectiveScanKernel>(call, context, /*backward=*/true);
}

}  // namespace partita::cpu
