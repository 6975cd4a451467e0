// A task is a run of heads that share their queries and keys, in one row. Its gradient first finds
// the state before each chunk of tokens, and then goes back through the chunks.

#include <algorithm>

#include "runtime/cpu/linear_attention_chunk.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/recurrent.h"

namespace partita::cpu {
namespace {

using enum LinearAttentionDescription::Operand;

constexpr int64_t kChunk = LinearAttentionChunk::kTokens;

// Longer runs share more work, but leave fewer tasks. The threads have no say, so that they change
// no sum's order.
int64_t RunLength(const LinearAttentionDescription& sizes) {
  constexpr int64_t kLongest = 4;
  constexpr int64_t kTasksWanted = 16;
  const int64_t affordable = sizes.batch * sizes.heads() / kTasksWanted;
  return std::clamp<int64_t>(affordable, 1, std::min(kLongest, sizes.group));
}

class LinearAttentionKernel final : public Kernel {
 public:
  LinearAttentionKernel(const Call& call, const Context& context, bool backward)
      : sizes_(call, backward),
        dtype_(call.inputs[0].dtype),
        threads_(context.threads),
        run_(RunLength(sizes_)),
        runs_(CeilDiv(sizes_.group, run_)),
        chunks_(CeilDiv(sizes_.length, kChunk)),
        stride_(simd::SpreadStride(sizes_.value_width)),
        key_floats_(sizes_.tokens() * sizes_.key_heads * sizes_.key_width),
        parallel_(threads_, sizes_.batch * sizes_.key_heads * runs_,
                  run_ * sizes_.length * sizes_.key_width * stride_) {
    const int64_t kept = (backward ? chunks_ : 1) * run_;
    tiles_ = own_.Add<float>(LinearAttentionChunk(sizes_, nullptr).floats());
    states_ = own_.Add<float>(kept * sizes_.key_width * stride_);
    residuals_ = own_.Add<float>(kept * kChunk * stride_);
    if (backward) of_states_ = own_.Add<float>(run_ * sizes_.key_width * stride_);
    shared_.Add<std::byte>(parallel_.workers() * own_.bytes());
    if (!backward || runs_ == 1) return;
    query_parts_ = shared_.Add<float>(runs_ * key_floats_);
    key_parts_ = shared_.Add<float>(runs_ * key_floats_);
  }

  int64_t WorkspaceBytes() const override { return shared_.bytes(); }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    parallel_.ForTasks([&](int64_t index, int worker) {
      const int64_t run = index % runs_;
      const Task task = {.inputs = inputs,
                         .outputs = outputs,
                         .shared = workspace,
                         .own = own_.OfWorker(workspace, worker),
                         .row = index / runs_ / sizes_.key_heads,
                         .key_head = index / runs_ % sizes_.key_heads,
                         .run = run,
                         .heads = std::min(run_, sizes_.group - run * run_)};
      LinearAttentionChunk chunk(sizes_, tiles_.In(task.own));
      Advance(task, chunk);
      if (sizes_.backward) Retreat(task, chunk);
    });
    if (!sizes_.backward || runs_ == 1) return;
    SumParts(query_parts_.In(workspace), runs_, key_floats_, {outputs[kQueries], dtype_}, threads_);
    SumParts(key_parts_.In(workspace), runs_, key_floats_, {outputs[kKeys], dtype_}, threads_);
  }

 private:
  struct Task {
    Inputs inputs;
    Outputs outputs;
    void* shared;
    void* own;
    int64_t row;
    int64_t key_head;
    int64_t run;
    int64_t heads;
  };

  // In these, `i` numbers a chunk of the row, and `h` a head of the run.
  int64_t FirstToken(const Task& task, int64_t i) const {
    return task.row * sizes_.length + i * kChunk;
  }
  int64_t KeyPlace(const Task& task, int64_t i) const {
    return (FirstToken(task, i) * sizes_.key_heads + task.key_head) * sizes_.key_width;
  }
  int64_t RatePlace(const Task& task, int64_t i, int64_t h) const {
    return FirstToken(task, i) * sizes_.heads() + task.key_head * sizes_.group + task.run * run_ +
           h;
  }
  // Only the gradient keeps one for each chunk.
  simd::Tile Kept(float* tiles, int64_t rows, int64_t i, int64_t h) const {
    return {tiles + ((sizes_.backward ? i * run_ : 0) + h) * rows * stride_, stride_};
  }
  simd::Tile StateBefore(const Task& task, int64_t i, int64_t h) const {
    return Kept(states_.In(task.own), sizes_.key_width, i, h);
  }
  simd::Tile Residuals(const Task& task, int64_t i, int64_t h) const {
    return Kept(residuals_.In(task.own), kChunk, i, h);
  }

  simd::ConstFloats Input(const Task& task, int input, int64_t at) const {
    return simd::ConstFloats{task.inputs[input], dtype_} + at;
  }

  void LoadKeys(const Task& task, int64_t i, bool with_queries, LinearAttentionChunk& chunk) const {
    const int64_t at = KeyPlace(task, i);
    chunk.LoadKeys(with_queries ? Input(task, kQueries, at) : simd::ConstFloats(),
                   Input(task, kKeys, at), sizes_.LinksOf(task.inputs.data()), FirstToken(task, i),
                   std::min(kChunk, sizes_.length - i * kChunk));
  }

  void LoadHead(const Task& task, int64_t at, LinearAttentionChunk& chunk) const {
    chunk.LoadHead(static_cast<const float*>(task.inputs[kLogDecays]) + at * sizes_.decays,
                   static_cast<const float*>(task.inputs[kRates]) + at);
  }

  void Advance(const Task& task, LinearAttentionChunk& chunk) const {
    std::fill_n(states_.In(task.own), run_ * sizes_.key_width * stride_, 0.0F);
    for (int64_t i = 0; i < chunks_; ++i) {
      LoadKeys(task, i, /*with_queries=*/!sizes_.backward, chunk);
      for (int64_t h = 0; h < task.heads; ++h) {
        const int64_t at = RatePlace(task, i, h);
        const simd::Tile state = StateBefore(task, i, h);
        LoadHead(task, at, chunk);
        chunk.Write(Input(task, kValues, at * sizes_.value_width), state, Residuals(task, i, h));
        if (!sizes_.backward)
          chunk.Read(state, simd::Floats{task.outputs[0], dtype_} + at * sizes_.value_width);
        if (i + 1 < chunks_) chunk.Advance(state, StateBefore(task, i + 1, h));
      }
    }
  }

  void Retreat(const Task& task, LinearAttentionChunk& chunk) const {
    const auto key_gradient = [&](int output, Slot<float> parts, int64_t i) {
      const simd::Floats all = runs_ == 1
                                   ? simd::Floats{task.outputs[output], dtype_}
                                   : simd::Floats{parts.In(task.shared) + task.run * key_floats_};
      return all + KeyPlace(task, i);
    };
    std::fill_n(of_states_.In(task.own), run_ * sizes_.key_width * stride_, 0.0F);
    for (int64_t i = chunks_ - 1; i >= 0; --i) {
      LoadKeys(task, i, /*with_queries=*/true, chunk);
      for (int64_t h = 0; h < task.heads; ++h) {
        const int64_t at = RatePlace(task, i, h);
        LoadHead(task, at, chunk);
        chunk.Backpropagate(
            StateBefore(task, i, h), Residuals(task, i, h),
            {.result = Input(task, sizes_.result_gradient_input(), at * sizes_.value_width),
             .state = Kept(of_states_.In(task.own), sizes_.key_width, 0, h),
             .values = simd::Floats{task.outputs[kValues], dtype_} + at * sizes_.value_width,
             .log_decays = static_cast<float*>(task.outputs[kLogDecays]) + at * sizes_.decays,
             .rates = static_cast<float*>(task.outputs[kRates]) + at});
      }
      chunk.StoreKeyGradients(key_gradient(kQueries, query_parts_, i),
                              key_gradient(kKeys, key_parts_, i));
    }
  }

  const LinearAttentionDescription sizes_;
  const DType dtype_;
  const int threads_;
  const int64_t run_;
  const int64_t runs_;  // In a group.
  const int64_t chunks_;
  const int64_t stride_;  // Of states and residuals.
  const int64_t key_floats_;
  const Parallel parallel_;
  WorkspaceLayout own_;  // Each worker's, at the start of `shared_`.
  WorkspaceLayout shared_;
  Slot<float> tiles_, states_, residuals_, of_states_;
  Slot<float> query_parts_, key_parts_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareLinearAttention(const Call& call, const Context& context) {
  return std::make_unique<LinearAttentionKernel>(call, context, /*backward=*/false);
}

std::unique_ptr<Kernel> PrepareLinearAttentionGrad(const Call& call, const Context& context) {
  return std::make_unique<LinearAttentionKernel>(call, context, /*backward=*/true);
}

}  // namespace partita::cpu
