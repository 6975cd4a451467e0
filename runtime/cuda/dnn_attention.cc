// The one file that includes cudnn-frontend, whose headers are slow to compile.
#include "runtime/cuda/dnn_attention.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <stdexcept>
#include <unordered_map>
#include <vector>

namespace partita::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using View = DnnAttentionShape::View;

enum Id : uint8_t {
  kQ = 1,
  kK,
  kV,
  kBias,
  kOut,
  kStats,
  kDout,
  kDq,
  kDk,
  kDv,
  kDbias,
  kQueryLengths,
  kKeyLengths,
};

View Vector(int64_t count) { return {{count, 1, 1, 1}, {1, 1, 1, 1}}; }

// The one layout that the documentation gives for them.
View StatsOf(const DnnAttentionShape& shape) {
  const auto [batch, heads, queries, width] = shape.q.extents;
  return {{batch, heads, queries, 1}, {heads * queries, queries, 1, 1}};
}

// Without a type, a tensor has that of the graph's operands.
void Place(fe::graph::Tensor_attributes& tensor, Id id, const View& view,
           fe::DataType_t type = fe::DataType_t::NOT_SET) {
  tensor.set_uid(id)
      .set_dim({view.extents.begin(), view.extents.end()})
      .set_stride({view.strides.begin(), view.strides.end()})
      .set_data_type(type);
}

Tensor Input(fe::graph::Graph& graph, Id id, const View& view,
             fe::DataType_t type = fe::DataType_t::NOT_SET) {
  fe::graph::Tensor_attributes tensor;
  Place(tensor, id, view, type);
  return graph.tensor(tensor);
}

// What the two passes set alike.
template <typename Options>
Options OptionsOf(fe::graph::Graph& graph, const DnnAttentionShape& shape) {
  Options options;
  options.set_attn_scale(shape.scale);
  if (shape.causal_offset) {
    // Later queries of a row end at the last key that they are given, which cuDNN calls a causal
    // mask from the bottom right. It takes no bias there.
    const int offset = *shape.causal_offset;
    const bool from_bottom =
        offset > 0 && offset + shape.q.extents[2] == shape.k.extents[2] && !shape.bias;
    options
        .set_diagonal_alignment(from_bottom ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                            : fe::DiagonalAlignment_t::TOP_LEFT)
        .set_diagonal_band_right_bound(from_bottom ? 0 : offset);
  }
  // The left bound counts the query's own key.
  if (shape.window > 0) options.set_diagonal_band_left_bound(shape.window);
  if (shape.bias) options.set_bias(Input(graph, kBias, *shape.bias));
  if (shape.has_lengths) {
    const View lengths = Vector(shape.q.extents[0]);
    options.set_padding_mask(true)
        .set_seq_len_q(Input(graph, kQueryLengths, lengths, fe::DataType_t::INT32))
        .set_seq_len_kv(Input(graph, kKeyLengths, lengths, fe::DataType_t::INT32));
  }
  return options;
}

void DescribeForward(fe::graph::Graph& graph, const DnnAttentionShape& shape) {
  auto options = OptionsOf<fe::graph::SDPA_attributes>(graph, shape);
  options.set_generate_stats(true);
  const auto [out, stats] = graph.sdpa(Input(graph, kQ, shape.q), Input(graph, kK, shape.k),
                                       Input(graph, kV, shape.v), options);
  Place(out->set_output(true), kOut, shape.out);
  Place(stats->set_output(true), kStats, StatsOf(shape), fe::DataType_t::FLOAT);
}

void DescribeBackward(fe::graph::Graph& graph, const DnnAttentionShape& shape) {
  auto options = OptionsOf<fe::graph::SDPA_backward_attributes>(graph, shape);
  options.set_deterministic_algorithm(shape.deterministic);
  if (shape.bias_gradient) options.set_dbias(Input(graph, kDbias, *shape.bias));
  const auto [dq, dk, dv] = graph.sdpa_backward(
      Input(graph, kQ, shape.q), Input(graph, kK, shape.k), Input(graph, kV, shape.v),
      Input(graph, kOut, shape.out), Input(graph, kDout, shape.out),
      Input(graph, kStats, StatsOf(shape), fe::DataType_t::FLOAT), options);
  Place(dq->set_output(true), kDq, shape.q);
  Place(dk->set_output(true), kDk, shape.k);
  Place(dv->set_output(true), kDv, shape.v);
}

fe::error_t FindEngines(fe::graph::Graph& graph, const DnnTarget& target, bool deterministic) {
  if (target.handle == nullptr) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    std::vector<uint8_t> text(target.description.begin(), target.description.end());
    text.push_back(0);
    if (auto status = properties->deserialize(text); status.is_bad()) return status;
    graph.set_device_properties(properties);
  }
  if (auto status = graph.validate(); status.is_bad()) return status;
  if (auto status = graph.build_operation_graph(target.handle); status.is_bad()) return status;
  if (auto status = graph.create_execution_plans({fe::HeurMode_t::A}); status.is_bad()) {
    return status;
  }
  if (deterministic) graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
  return graph.check_support();
}

std::string RefusalOf(fe::error_t status) {
  if (status.is_good()) return "";
  return status.get_message().empty() ? "it gave no reason" : status.get_message();
}

}  // namespace

struct DnnAttention::Graph : fe::graph::Graph {
  cudnnHandle_t handle = nullptr;
};

DnnAttention::DnnAttention(const DnnTarget& target, const DnnAttentionShape& shape)
    : graph_(std::make_unique<Graph>()) {
  graph_->handle = target.handle;
  const bool is_half = shape.dtype == DType::kFloat16;
  graph_->set_io_data_type(is_half ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  (shape.backward ? DescribeBackward : DescribeForward)(*graph_, shape);
  refusal_ = RefusalOf(FindEngines(*graph_, target, shape.deterministic));
}

DnnAttention::~DnnAttention() = default;

void DnnAttention::Build() {
  if (refusal_.empty()) refusal_ = RefusalOf(graph_->build_plans());
}

int64_t DnnAttention::WorkspaceBytes() const { return graph_->get_workspace_size(); }

void DnnAttention::Run(const DnnAttentionOperands& operands) const {
  const std::initializer_list<std::pair<Id, const void*>> all = {
      {kQ, operands.q},
      {kK, operands.k},
      {kV, operands.v},
      {kBias, operands.bias},
      {kOut, operands.out},
      {kStats, operands.stats},
      {kDout, operands.dout},
      {kDq, operands.dq},
      {kDk, operands.dk},
      {kDv, operands.dv},
      {kDbias, operands.dbias},
      {kQueryLengths, operands.query_lengths},
      {kKeyLengths, operands.key_lengths}};
  // An identifier that the graph does not use may have gone to one of the frontend's own tensors.
  std::unordered_map<int64_t, void*> pointers;
  for (const auto& [id, pointer] : all) {
    if (pointer != nullptr) pointers[id] = const_cast<void*>(pointer);
  }
  fe::error_t status = graph_->execute(graph_->handle, pointers, operands.workspace);
  if (status.is_bad()) {
    throw std::runtime_error("cuDNN failed while running attention: " + status.get_message());
  }
}

}  // namespace partita::cuda
