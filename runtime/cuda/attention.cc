#include "runtime/cuda/attention.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "graph/error.h"
#include "runtime/cuda/attention_call.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/attention_staging.h"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {
namespace {

std::string KeyOf(const DnnAttentionShape& shape) {
  std::string key =
      fmt::format("attention {} {} {} {} {} {} {} {}", shape.backward, NameOf(shape.dtype),
                  shape.bias_gradient, shape.scale, shape.causal_offset.value_or(-1),
                  shape.has_lengths, shape.dropout, shape.deterministic);
  for (const DnnAttentionShape::View& view :
       {shape.q, shape.k, shape.v, shape.out, shape.bias.value_or(DnnAttentionShape::View())}) {
    key += fmt::format(" {}{}", view.extents, view.strides);
  }
  return key;
}

// cuDNN's refusal may run to pages, which start with the first engine's reason.
std::string Refused(const DnnAttention& attention) {
  constexpr std::string_view kLabel = "Reason: ";
  std::string_view refusal = attention.refusal();
  if (refusal.empty()) return "";
  if (const size_t at = refusal.find(kLabel); at != std::string_view::npos) {
    refusal.remove_prefix(at + kLabel.size());
  }
  return fmt::format("cuDNN says: {}", refusal.substr(0, refusal.find('\n')));
}

// The rule is the same for both passes, as with dropout each must draw the other's mask.
std::string WhyNotDnn(Device& device, const AttentionCall& call, bool any_mask) {
  if (!IsHalf(call.dtype)) return "cuDNN needs --precision bf16 or fp16";
  if (call.shape.width % 8 != 0 || call.shape.value_width % 8 != 0) {
    return "cuDNN needs head widths that are multiples of 8";
  }
  if (call.shape.dropout.rate == 0) return "";
  if (!any_mask) return "cuDNN's dropout mask would depend on the plan";
  if (const float rate = call.ForDnn().dropout; rate == 0 || rate == 1) {
    return "cuDNN drops in steps of 1/16";
  }
  AttentionCall pass = call;
  pass.bias_gradient = false;
  for (const bool backward : {false, true}) {
    pass.backward = backward;
    const DnnAttentionShape shape = pass.ForDnn();
    const auto why = device.cache().Share<std::string>("refusal of " + KeyOf(shape), [&] {
      return std::make_shared<std::string>(Refused(DnnAttention({device.Dnn()}, shape)));
    });
    if (!why->empty()) return *why;
  }
  return "";
}

Prepared Tiled(const AttentionCall& call) {
  if (!call.backward) {
    return {[=](const Operands& operands) { LaunchAttention(call.Name(operands), call.shape); }};
  }
  const AxesReduction bias_sums = call.BiasSums();
  return {[=](const Operands& operands) {
            LaunchAttentionGrad(call.Name(operands), call.shape, bias_sums);
          },
          call.shape.GradWorkspaceBytes() + bias_sums.grid.WorkspaceBytes()};
}

// cuDNN's kernels, between ours that stage its operands.
class ThroughDnn {
 public:
  ThroughDnn(const AttentionCall& call, std::shared_ptr<const DnnAttention> attention)
      : call_(call), attention_(std::move(attention)) {
    const AttentionShape& shape = call.shape;
    const DnnAttentionShape dnn = call.ForDnn();
    unplaced_.keys = dnn.k.extents[2];
    stats_ = Reserve(shape.rows() * sizeof(float));
    if (dnn.dropout > 0) {
      seed_ = Reserve(sizeof(int64_t));
      offset_ = Reserve(sizeof(int64_t));
    }
    if (dnn.has_lengths) {
      query_lengths_ = Reserve(shape.batch * sizeof(int32_t));
      key_lengths_ = Reserve(shape.batch * sizeof(int32_t));
    }
    if (dnn.bias) {
      std::copy_n(dnn.bias->extents.begin(), 3, unplaced_.bias_extents);
      unplaced_.bias_pitch = dnn.bias->strides[2];
      bias_ = Reserve(unplaced_.BiasCount() * SizeOf(call.dtype));
    }
    if (call.bias_gradient) {
      dbias_ = Reserve(unplaced_.BiasCount() * SizeOf(call.dtype));
      bias_sums_ = call.BiasSums();
    }
    rest_ = Reserve(std::max(attention_->WorkspaceBytes(), bias_sums_.grid.WorkspaceBytes()));
    if (call.backward && unplaced_.keys < shape.keys) {
      unseen_keys_ = Unseen(shape.width, shape.key_pitch);
      unseen_values_ = Unseen(shape.value_width, shape.value_pitch);
    }
  }

  int64_t WorkspaceBytes() const { return workspace_bytes_; }

  void operator()(const Operands& unnamed) const {
    const AttentionOperands operands = call_.Name(unnamed);
    const auto at = [&](Place place) -> void* {
      return place ? static_cast<std::byte*>(operands.workspace) + *place : nullptr;
    };
    AttentionStaging staging = unplaced_;
    staging.stats = static_cast<float*>(at(stats_));
    staging.seed = static_cast<int64_t*>(at(seed_));
    staging.offset = static_cast<int64_t*>(at(offset_));
    staging.query_lengths = static_cast<int32_t*>(at(query_lengths_));
    staging.key_lengths = static_cast<int32_t*>(at(key_lengths_));
    staging.bias = {at(bias_), call_.dtype};
    staging.dbias = {at(dbias_), call_.dtype};

    LaunchAttentionPrologue(operands, call_.shape, staging);
    attention_->Run({.q = operands.q.data,
                     .k = operands.k.data,
                     .v = operands.v.data,
                     .bias = staging.bias.data,
                     .out = operands.out.data,
                     .stats = staging.stats,
                     .dout = operands.dout.data,
                     .dq = operands.dq.data,
                     .dk = operands.dk.data,
                     .dv = operands.dv.data,
                     .dbias = staging.dbias.data,
                     .seed = staging.seed,
                     .offset = staging.offset,
                     .query_lengths = staging.query_lengths,
                     .key_lengths = staging.key_lengths,
                     .workspace = at(rest_)});
    if (!call_.backward) LaunchAttentionEpilogue(operands, call_.shape, staging);
    if (call_.bias_gradient) {
      LaunchStagedBiasGrad(operands, call_.shape, staging, bias_sums_, at(rest_));
    }
    if (unseen_keys_.count == 0) return;
    LaunchZeroBox(operands.stream, unseen_keys_.count, unseen_keys_.offsets, operands.dk);
    LaunchZeroBox(operands.stream, unseen_values_.count, unseen_values_.offsets, operands.dv);
  }

 private:
  using Place = std::optional<int64_t>;  // In the workspace.

  struct Box {
    int64_t count = 0;
    Indexer offsets;
  };

  int64_t Reserve(int64_t bytes) {
    return std::exchange(workspace_bytes_, workspace_bytes_ + Aligned(bytes));
  }

  // The keys or values that lie after all of this rank's queries.
  Box Unseen(int64_t width, int64_t pitch) const {
    const AttentionShape& shape = call_.shape;
    const Shape extents = {shape.batch, shape.keys - unplaced_.keys, shape.key_heads * width};
    return {NumElements(extents),
            MakeIndexer(extents, {shape.keys * pitch, pitch, 1}, unplaced_.keys * pitch)};
  }

  AttentionCall call_;
  std::shared_ptr<const DnnAttention> attention_;
  AttentionStaging unplaced_;
  Place stats_, seed_, offset_, query_lengths_, key_lengths_, bias_, dbias_, rest_;
  int64_t workspace_bytes_ = 0;
  AxesReduction bias_sums_;
  Box unseen_keys_, unseen_values_;
};

}  // namespace

Prepared PrepareAttention(Device& device, const Call& plain_or_packed) {
  const AttentionCall call(plain_or_packed);
  std::string why = WhyNotDnn(device, call, plain_or_packed.attributes.Flag("any_mask"));
  if (why.empty()) {
    const DnnAttentionShape shape = call.ForDnn();
    const auto attention = device.cache().Share<DnnAttention>(KeyOf(shape), [&] {
      auto made = std::make_shared<DnnAttention>(DnnTarget{device.Dnn()}, shape);
      made->Build();
      return made;
    });
    why = Refused(*attention);
    if (why.empty()) {
      if (shape.dropout != static_cast<float>(call.shape.dropout.rate)) {
        device.cache().Warn(fmt::format(
            "attention's dropout is {} and not {:g}, as cuDNN drops in steps of 1/16; --without "
            "attention-fusion keeps the rate",
            shape.dropout, call.shape.dropout.rate));
      }
      const ThroughDnn kernel(call, attention);
      return {kernel, kernel.WorkspaceBytes()};
    }
    if (shape.dropout > 0) {
      throw InputError(
          "attention with dropout needs cuDNN for both passes or for neither, but for {} {}; pass "
          "--without attention-fusion",
          plain_or_packed.op, why);
    }
  }
  device.cache().Warn(fmt::format("{} attention with heads of width {} runs on slow kernels; {}",
                                  NameOf(call.dtype), call.shape.width, why));
  return Tiled(call);
}

}  // namespace partita::cuda
