#include "tests/training/attention_layer.h"

#include <random>

#include "ops_info/op_names.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

constexpr int64_t kModelWidth = 4;

Value BiasOf(GraphBuilder& builder, const AttentionLayer& layer) {
  if (layer.bias == AttentionLayer::Bias::kNone) return {};
  const Shape shape = {
      1, layer.bias == AttentionLayer::Bias::kByHeadAndKey ? layer.key_heads * layer.group : 1,
      layer.bias == AttentionLayer::Bias::kByQueryAndKey ? layer.length : 1, layer.length};
  return builder.Parameter("bias", shape, layer.trains_bias);
}

void Build(GraphBuilder& builder, const AttentionLayer& layer) {
  const Value x = FloatInput(builder, {layer.rows, layer.length, kModelWidth});
  const int64_t heads = layer.key_heads * layer.group;
  const Shape columns = {heads * layer.width, layer.key_heads * layer.width,
                         layer.key_heads * layer.value_width};
  const std::vector<Value> flat =
      layer.is_packed ? Split(Dense(x, "qkv", columns[0] + columns[1] + columns[2]), 2, columns)
                      : std::vector{Dense(x, "q", columns[0]), Dense(x, "k", columns[1]),
                                    Dense(x, "v", columns[2])};
  const auto in_heads = [&](int part, int64_t count) {
    return Reshape(flat[part], {layer.rows, layer.length, count, columns[part] / count});
  };
  AttentionOptions options{.scale = 0.4,
                           .causal = layer.causal,
                           .bias = BiasOf(builder, layer),
                           .dropout = layer.dropout,
                           .window = layer.window,
                           .cap = layer.cap};
  if (layer.has_documents)
    options.document_starts = builder.Input("starts", DType::kInt64, {layer.rows, layer.length});
  if (layer.has_sinks) options.sinks = builder.Parameter("sinks", {heads});
  builder.Output(Attention(in_heads(0, heads), in_heads(1, layer.key_heads),
                           in_heads(2, layer.key_heads), options));
}

Array DocumentStarts(const AttentionLayer& layer) {
  std::mt19937 dice(layer.length);
  std::vector<int64_t> starts;
  for (int64_t token = 0; token < layer.rows * layer.length; ++token) {
    const int64_t position = token % layer.length;
    starts.push_back(position == 0 || dice() % 9 == 0 ? position : starts.back());
  }
  return Array::FromInts({layer.rows, layer.length}, starts);
}

}  // namespace

std::string AttentionLayer::Describe() const {
  return fmt::format(
      "{} x {} tokens, {} x {} heads of {} and {}, causal {}, window {}, documents {}, sinks {}, "
      "cap {}, dropout {}, bias {} which trains {}, packed {}",
      rows, length, key_heads, group, width, value_width, causal, window, has_documents, has_sinks,
      cap, dropout, static_cast<int>(bias), trains_bias, is_packed);
}

Scenario ScenarioOf(const AttentionLayer& layer, DType precision) {
  Scenario scenario([layer](GraphBuilder& builder) { Build(builder, layer); }, LossKind::kMse);
  scenario.run.job.precision = precision;
  scenario.keep_outputs = true;
  const Shape result = {layer.rows, layer.length, layer.key_heads * layer.group, layer.value_width};
  scenario.data = {
      {"x", RandomArray({DType::kFloat32, {layer.rows, layer.length, kModelWidth}}, 1)},
      {"labels", RandomArray({DType::kFloat32, result}, 2)}};
  if (layer.has_documents) scenario.data["starts"] = DocumentStarts(layer);
  return scenario;
}

std::string ClusterOfManyRounds() {
  Cluster cluster = *FindPreset("h100");
  cluster.device.tile_size = cluster.device.tiles_per_wave = 1;
  cluster.inside_node.bandwidth = 1e3;
  return ClusterText(cluster);
}

Placement SplittingTheSequence(const Mesh& mesh) { return {{mesh}, {{"Attention", 0, 1}}}; }

std::vector<const Call*> AttentionCallsOf(const Program& program) {
  std::vector<const Call*> calls;
  for (const ScheduleEntry& entry : program.schedule) {
    for (const Step& step : program.segments[entry.segment].steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel != nullptr && kernel->call->op == ops::kAttention)
        calls.push_back(kernel->call.get());
    }
  }
  return calls;
}

}  // namespace partita
