#include "runtime/cuda/attention.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cost_model/attention_blocks.h"
#include "program/gpu/workspace.h"
#include "runtime/cuda/attention_call.h"
#include "runtime/cuda/blocked_attention.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/attention_staging.h"
#include "runtime/cuda/kernels/attention_tiles.h"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {
namespace {

std::string KeyOf(const DnnAttentionShape& shape) {
  std::string key =
      fmt::format("attention {} {} {} {} {} {} {} {}", shape.backward, NameOf(shape.dtype),
                  shape.bias_gradient, shape.scale, shape.causal_offset.value_or(-1), shape.window,
                  shape.has_lengths, shape.deterministic);
  for (const DnnAttentionShape::View& view :
       {shape.q, shape.k, shape.v, shape.out, shape.bias.value_or(DnnAttentionShape::View())}) {
    key += fmt::format(" {}{}", view.extents, view.strides);
  }
  return key;
}

// cuDNN's refusal may run to pages, which start with the first engine's reason.
std::string_view FirstReason(std::string_view refusal) {
  constexpr std::string_view kLabel = "Reason: ";
  if (const size_t at = refusal.find(kLabel); at != std::string_view::npos) {
    refusal.remove_prefix(at + kLabel.size());
  }
  return refusal.substr(0, refusal.find('\n'));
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
    if (dnn.has_lengths) {
      query_lengths_ = Reserve(shape.batch * sizeof(int32_t));
      key_lengths_ = Reserve(shape.batch * sizeof(int32_t));
    }
    if (dnn.bias) {
      std::copy_n(dnn.bias->extents.begin(), 3, unplaced_.bias_extents);
      if (dnn.bias->strides[2] == 0) unplaced_.bias_extents[2] = 1;
      unplaced_.bias_pitch = dnn.bias->strides[1] / unplaced_.bias_extents[2];
      bias_ = Reserve(unplaced_.BiasCount() * SizeOf(call.dtype));
    }
    if (call.trains_bias) {
      dbias_ = Reserve(unplaced_.BiasCount() * SizeOf(call.dtype));
      bias_sums_ = call.BiasSums();
    }
    rest_ = Reserve(std::max(attention_->WorkspaceBytes(), bias_sums_.grid.WorkspaceBytes()));
    const KeyRange seen = call.SeenKeys();
    key_offset_ = seen.begin * shape.key_pitch * SizeOf(call.dtype);
    value_offset_ = seen.begin * shape.value_pitch * SizeOf(call.dtype);
    for (const KeyRange unseen : {KeyRange{0, seen.begin}, {seen.end, shape.keys}}) {
      if (!call.backward || unseen.begin == unseen.end) continue;
      unseen_.emplace_back(BoxOf(unseen, shape.width, shape.key_pitch),
                           BoxOf(unseen, shape.value_width, shape.value_pitch));
    }
  }

  int64_t WorkspaceBytes() const { return workspace_bytes_; }

  void operator()(const Operands& unnamed) const {
    const AttentionOperands operands = call_.Name(unnamed);
    const auto at = [&](Place place) -> void* {
      return place ? static_cast<std::byte*>(operands.workspace) + *place : nullptr;
    };
    const auto from = [](const void* array, int64_t offset) -> void* {
      return array == nullptr ? nullptr
                              : static_cast<std::byte*>(const_cast<void*>(array)) + offset;
    };
    AttentionStaging staging = unplaced_;
    staging.stats = static_cast<float*>(at(stats_));
    staging.query_lengths = static_cast<int32_t*>(at(query_lengths_));
    staging.key_lengths = static_cast<int32_t*>(at(key_lengths_));
    staging.bias = {at(bias_), call_.dtype};
    staging.dbias = {at(dbias_), call_.dtype};

    LaunchAttentionPrologue(operands, call_.shape, staging);
    attention_->Run({.q = operands.q.data,
                     .k = from(operands.k.data, key_offset_),
                     .v = from(operands.v.data, value_offset_),
                     .bias = staging.bias.data,
                     .out = operands.out.data,
                     .stats = staging.stats,
                     .dout = operands.dout.data,
                     .dq = operands.dq.data,
                     .dk = from(operands.dk.data, key_offset_),
                     .dv = from(operands.dv.data, value_offset_),
                     .dbias = staging.dbias.data,
                     .query_lengths = staging.query_lengths,
                     .key_lengths = staging.key_lengths,
                     .workspace = at(rest_)});
    if (!call_.backward) LaunchAttentionEpilogue(operands, call_.shape, staging);
    if (call_.trains_bias) {
      LaunchStagedBiasGrad(operands, call_.shape, staging, bias_sums_, at(rest_));
    }
    for (const auto& [keys, values] : unseen_) {
      LaunchZeroBox(operands.stream, keys.count, keys.offsets, operands.dk);
      LaunchZeroBox(operands.stream, values.count, values.offsets, operands.dv);
    }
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

  // Of the keys or of the values.
  Box BoxOf(KeyRange range, int64_t width, int64_t pitch) const {
    const AttentionShape& shape = call_.shape;
    const Shape extents = {shape.batch, range.end - range.begin, shape.key_heads * width};
    return {NumElements(extents),
            MakeIndexer(extents, {shape.keys * pitch, pitch, 1}, range.begin * pitch)};
  }

  AttentionCall call_;
  std::shared_ptr<const DnnAttention> attention_;
  AttentionStaging unplaced_;
  Place stats_, query_lengths_, key_lengths_, bias_, dbias_, rest_;
  int64_t workspace_bytes_ = 0;
  AxesReduction bias_sums_;
  int64_t key_offset_ = 0;  // These two are the bytes before the first key that is seen.
  int64_t value_offset_ = 0;
  std::vector<std::pair<Box, Box>> unseen_;  // The keys and values that none of the queries see.
};

}  // namespace

Prepared PrepareAttention(Device& device, const Call& plain_or_packed) {
  if (NeedsBlocks(AttentionDescription(plain_or_packed))) {
    return PrepareBlockedAttention(device, plain_or_packed, /*raises_bias=*/false);
  }
  const AttentionCall call(plain_or_packed);
  if (RunsInTiles(call)) {
    const auto launch = call.backward ? LaunchAttentionGradInTiles : LaunchAttentionInTiles;
    return {[=](const Operands& operands) { launch(call.Name(operands), call.shape); },
            AttentionWorkspaceBytes(plain_or_packed)};
  }
  const DnnAttentionShape shape = call.ForDnn();
  const auto attention = device.cache().Share<DnnAttention>(KeyOf(shape), [&] {
    auto made = std::make_shared<DnnAttention>(DnnTarget{device.Dnn()}, shape);
    made->Build();
    return made;
  });
  if (attention->refusal().empty()) {
    const ThroughDnn kernel(call, attention);
    return {kernel, kernel.WorkspaceBytes()};
  }
  device.cache().Warn(fmt::format(
      "{} with heads of width {} runs as blocks of products, which is slower than the plan "
      "expects; cuDNN says: {}",
      call.backward ? "attention's gradient" : "attention", call.shape.width,
      FirstReason(attention->refusal())));
  return PrepareBlockedAttention(device, plain_or_packed, /*raises_bias=*/true);
}

}  // namespace partita::cuda
