#include "ops_info/step/own_loss.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops_info/ops/functions.h"
#include "ops_info/step/factoring.h"
#include "ops_info/step/lineage.h"
#include "ops_info/step/roles.h"

namespace partita {
namespace {

// Each row of the batch carries a copy, so a count is small: one number, or one for each class.
constexpr int64_t kMostCountElements = 1 << 12;

std::vector<bool> FindRows(const Graph& graph) {
  Factoring factoring = FindFactors(graph);
  AssignRoles(graph, {}, factoring);
  std::vector<bool> has_rows;
  for (const FactoredType& type : factoring.tensors) has_rows.push_back(type.Has(Role::kBatch));
  return has_rows;
}

class Splitter {
 public:
  explicit Splitter(Graph model)
      : whole_(std::move(model)),
        lineage_(LineageOf(whole_)),
        has_rows_(FindRows(whole_)),
        rows_(whole_.tensors[whole_.TensorsOfKind(TensorKind::kInput)[0]].shape[0]),
        counts_(whole_),
        parts_(whole_) {
    counts_.graph().outputs.clear();
    counts_.graph().updates.clear();
  }

  SplitLoss Run() && {
    SplitLoss result;
    const GraphBuilder::Scope scope(parts_, "loss");
    const std::vector<bool> needed = FindNeeded();
    bool is_linear = whole_.updates.empty();
    for (NodeId n = 0; n < std::ssize(whole_.nodes); ++n) {
      const Node& node = whole_.nodes[n];
      for (const TensorId t : node.outputs) {
        if (!needed[t] || !IsCount(t)) continue;
        result.depends_on_counts |= lineage_[t].has_data;
        fed_[t] = Fed(t);
      }
      const auto is_computed = [&](TensorId t) { return needed[t] && !IsCount(t); };
      if (std::ranges::none_of(node.outputs, is_computed)) continue;
      is_linear &= Rewire(n);
      // A count that weights or predictions have a part in cannot be known ahead.
      result.depends_on_counts |=
          node.op == "Div" && is_part_[node.inputs[1]] && !has_rows_[node.outputs[0]];
    }
    result.counts = Pruned(counts_.graph());
    if (!is_linear || !is_part_[whole_.outputs[0]]) return result;

    // With the sums as further outputs, their ids survive the pruning.
    Graph graph = parts_.graph();
    graph.outputs.insert(graph.outputs.end(), sums_.begin(), sums_.end());
    graph = Pruned(graph);
    Factoring factoring = FindFactors(graph);
    if (!AssignRoles(graph, graph.outputs, factoring).row_coupling.empty()) return result;
    graph.outputs.resize(1);
    result.model = std::move(graph);
    return result;
  }

 private:
  bool ReadsRows(const Node& node) const {
    return std::ranges::any_of(node.inputs, [&](TensorId t) { return has_rows_[t]; });
  }

  bool IsCount(TensorId t) const {
    const Tensor& tensor = whole_.tensors[t];
    return tensor.producer != kNone && !has_rows_[t] && lineage_[t].IsKnownAhead() &&
           ReadsRows(whole_.nodes[tensor.producer]) &&
           NumElements(tensor.shape) <= kMostCountElements;
  }

  std::vector<bool> FindNeeded() const {
    std::vector<bool> needed(whole_.tensors.size());
    needed[whole_.outputs[0]] = true;
    for (auto node = whole_.nodes.rbegin(); node != whole_.nodes.rend(); ++node) {
      if (std::ranges::none_of(node->outputs, [&](TensorId t) { return needed[t] && !IsCount(t); }))
        continue;
      for (const TensorId t : node->inputs) needed[t] = true;
    }
    return needed;
  }

  // The input that holds `count` in every row.
  Value InputFor(Value count) {
    Shape shape = {rows_, NumElements(count.shape())};
    if (shape[1] == 1) shape.pop_back();
    const size_t number = counts_.graph().outputs.size();
    counts_.Output(count);
    return parts_.Input(fmt::format("{}{}", kBatchCountPrefix, number), count.dtype(), shape);
  }

  // All rows hold the same, so the largest among any of them is the whole batch's count.
  TensorId Fed(TensorId t) {
    const Tensor& tensor = whole_.tensors[t];
    const DType number = tensor.dtype == DType::kBool ? DType::kInt64 : tensor.dtype;
    const Value largest = ReduceMax(InputFor(Cast(counts_.ValueOf(t), number)), {0}, true);
    sums_.push_back(largest.id());
    return Cast(Reshape(largest, tensor.shape), tensor.dtype).id();
  }

  // A term that no row has a part in, such as a penalty on weights, is shared out among the rows.
  TensorId SharedOut(TensorId t) {
    if (!share_) {
      const Value sum = ReduceSum(InputFor(counts_.Scalar(1, DType::kFloat32)), {0}, true);
      sums_.push_back(sum.id());
      share_ = Reshape(sum, {}) / static_cast<double>(rows_);
    }
    return (parts_.ValueOf(t) * share_).id();
  }

  // Points a node at the counts that are fed. False if its result over the whole batch would not be
  // the sum of its results over the parts.
  bool Rewire(NodeId n) {
    const Node& node = whole_.nodes[n];
    const auto parts = std::ranges::count_if(node.inputs, [&](TensorId t) { return is_part_[t]; });
    const bool sums_rows = ReadsRows(node) && !has_rows_[node.outputs[0]];
    const bool joins = IsOneOf(node, {"Add", "Concat", "Sub", "Where"});
    if (sums_rows) sums_.push_back(node.outputs[0]);
    for (const TensorId t : node.outputs) is_part_[t] = sums_rows || parts > 0;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const TensorId t = node.inputs[i];
      TensorId input = fed_.contains(t) ? fed_[t] : t;
      if (parts > 0 && joins && !is_part_[t] && IsFloat(whole_.tensors[t].dtype))
        input = SharedOut(input);
      parts_.graph().nodes[n].inputs[i] = input;
    }
    if (parts == 0) return !sums_rows || IsOneOf(node, {"MatMul", "ReduceSum"});
    if (ReadsRows(node) || has_rows_[node.outputs[0]]) return false;
    if (!IsFloat(whole_.tensors[node.outputs[0]].dtype)) return false;
    if (joins) return true;
    if (IsOneOf(node, {"MatMul", "Mul"})) return parts == 1;
    return parts == 1 && is_part_[node.inputs[0]] &&
           IsOneOf(node, {"Cast", "Div", "Expand", "Gather", "Identity", "Neg", "ReduceSum",
                          "Reshape", "Slice", "Split", "Transpose"});
  }

  const Graph whole_;
  const std::vector<Lineage> lineage_;
  const std::vector<bool> has_rows_;
  const int64_t rows_;
  GraphBuilder counts_;
  GraphBuilder parts_;
  // Whether a tensor has only some rows' part of its value.
  std::vector<bool> is_part_ = std::vector<bool>(whole_.tensors.size());
  std::map<TensorId, TensorId> fed_;
  std::vector<TensorId> sums_;  // What reduces over rows in `parts_`.
  Value share_;                 // These rows, as a share of the batch.
};

constexpr int kMostFractionDepth = 16;

bool IsNumberUpTo(const Graph& graph, TensorId t, double most) {
  const Tensor& tensor = graph.tensors[t];
  return tensor.kind == TensorKind::kConstant && tensor.value.size() == 1 &&
         tensor.value.ToDoubles()[0] <= most;
}

// Looks through what keeps a count from being 0.
TensorId Unguarded(const Graph& graph, TensorId t) {
  t = Behind(graph, t, {"Cast", "Reshape"});
  const Node* guard = ProducerAmong(graph, t, {"Add", "Max", "Where"});
  if (guard == nullptr) return t;
  const TensorId a = guard->inputs.end()[-2];
  const TensorId b = guard->inputs.end()[-1];
  const double most = guard->op == "Add" ? 1e-3 : 1;
  const TensorId count = IsNumberUpTo(graph, a, most) ? b : IsNumberUpTo(graph, b, most) ? a : t;
  return Behind(graph, count, {"Cast", "Reshape"});
}

std::optional<Fraction> FractionOf(GraphBuilder& builder, TensorId t,
                                   const std::vector<Lineage>& lineage, int depth) {
  const Graph& graph = builder.graph();
  const Node* found = ProducerAmong(graph, Behind(graph, t, {"Cast", "Reshape"}),
                                    {"Add", "Div", "Mul", "Neg", "Sub"});
  if (found == nullptr || depth == 0) return std::nullopt;
  const Node node = *found;
  const auto scalar = [&](TensorId of) { return Reshape(builder.ValueOf(of), {}); };
  if (node.op == "Div" && lineage[node.inputs[1]].has_data) {
    const TensorId count = Unguarded(graph, node.inputs[1]);
    if (!lineage[count].IsKnownAhead() || ProducerAmong(graph, count, {"ReduceSum"}) == nullptr)
      return std::nullopt;
    return Fraction{scalar(node.inputs[0]), builder.ValueOf(count)};
  }
  std::vector<Value> sums;
  Value count;
  for (const TensorId input : node.inputs) {
    if (IsOneOf(node, {"Div", "Mul"}) && !lineage[input].has_data) {
      sums.push_back(scalar(input));
      continue;
    }
    const std::optional<Fraction> term = FractionOf(builder, input, lineage, depth - 1);
    if (!term || (count && (node.op == "Mul" || term->count.id() != count.id())))
      return std::nullopt;
    sums.push_back(term->sum);
    count = term->count;
  }
  if (!count) return std::nullopt;
  for (Value& sum : sums) sum = Cast(sum, AccumulatorOf(sum.dtype()));
  return Fraction{builder.Apply(node.op, sums), count};
}

}  // namespace

SplitLoss SplitOwnLoss(const Graph& model) {
  Graph loss = model;
  loss.outputs.resize(1);
  return Splitter(Pruned(loss)).Run();
}

std::optional<Fraction> AsFraction(Value loss) {
  return FractionOf(loss.builder(), loss.id(), LineageOf(loss.builder().graph()),
                    kMostFractionDepth);
}

}  // namespace partita
