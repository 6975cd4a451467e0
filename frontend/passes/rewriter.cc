#include "frontend/passes/rewriter.h"

#include <fmt/ranges.h>

#include <string_view>
#include <utility>

#include "frontend/passes/constants.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// A rewrite may set off another, along a chain of any length. Past this, nodes stay as they are.
constexpr int kMaxDepth = 100;

std::string_view BytesOf(const Array& array) {
  return {reinterpret_cast<const char*>(array.data()), static_cast<size_t>(array.bytes())};
}

}  // namespace

Rewriter::Rewriter(GraphBuilder& builder, std::vector<Rule> rules)
    : builder_(builder), rules_(std::move(rules)) {
  for (const Node& node : builder.graph().nodes) {
    for (const TensorId input : node.inputs) ++uses_[input];
  }
  for (const TensorId output : builder.graph().outputs) ++uses_[output];
}

Value Rewriter::Settled(Value value) {
  CatchUp();
  return builder_.ValueOf(Resolve(value.id()));
}

Graph Rewriter::Finish() {
  CatchUp();
  Graph& graph = builder_.graph();
  if (origin_.empty()) origin_ = "output";
  for (TensorId& output : graph.outputs) output = Resolve(output);
  for (StateUpdate& update : graph.updates) update.value = Resolve(update.value);
  return Pruned(graph);
}

std::vector<Value> Rewriter::Reapply(const Site& site, const std::vector<Value>& inputs) {
  return Reapply(site, inputs, site.attributes);
}

std::vector<Value> Rewriter::Reapply(const Site& site, const std::vector<Value>& inputs,
                                     Attributes attributes) {
  std::vector<Value> outputs = builder_.ApplyMany(site.op, inputs, std::move(attributes));
  std::vector<Node>& nodes = builder_.graph().nodes;
  nodes.back().name = nodes[site.id].name;
  named_.insert(nodes.size() - 1);
  return outputs;
}

bool Rewriter::IsShared(Value value) const {
  const auto found = uses_.find(value.id());
  return found != uses_.end() && found->second > 1;
}

bool Rewriter::SpendOnFolding(int64_t elements) {
  if (elements > folding_allowance_) return false;
  folding_allowance_ -= elements;
  return true;
}

void Rewriter::CatchUp() {
  // Whatever a visit adds, that visit also sees to.
  const NodeId end = builder_.graph().nodes.size();
  const std::string origin = origin_;
  for (NodeId id = next_; id < end; ++id) {
    std::string& name = builder_.graph().nodes[id].name;
    if (!origin.empty() && !named_.contains(id)) name = origin;
    origin_ = name;
    next_ = builder_.graph().nodes.size();
    ++depth_;
    Visit(id);
    --depth_;
  }
  origin_ = origin;
  next_ = builder_.graph().nodes.size();
}

void Rewriter::Visit(NodeId id) {
  std::vector<TensorId> inputs = builder_.graph().nodes[id].inputs;
  for (TensorId& input : inputs) input = Resolve(input);
  builder_.graph().nodes[id].inputs = inputs;
  const Site site = SiteOf(builder_, id);

  const std::string key =
      fmt::format("{}({}){}", site.op, fmt::join(inputs, ","), site.attributes.ToString());
  Replacement replacement;
  if (const auto equal = nodes_by_key_.find(key); equal != nodes_by_key_.end()) {
    replacement = SiteOf(builder_, equal->second).outputs;
  } else {
    for (size_t r = 0; r < rules_.size() && replacement.empty() && depth_ < kMaxDepth; ++r) {
      replacement = rules_[r](*this, site);
    }
  }
  CatchUp();
  for (size_t i = 0; i < replacement.size(); ++i) {
    PARTITA_CHECK(replacement[i].tensor().type() == site.outputs[i].tensor().type());
    Replace(site.outputs[i].id(), Resolve(replacement[i].id()));
  }
  nodes_by_key_.emplace(key, id);
}

TensorId Rewriter::Resolve(TensorId id) {
  if (const auto found = replacements_.find(id); found != replacements_.end()) return found->second;
  if (builder_.graph().tensors[id].kind != TensorKind::kConstant) return id;

  const Array value = builder_.graph().tensors[id].value;
  const Array compact = Compacted(value);
  if (compact.shape() == value.shape()) return replacements_[id] = Intern(id);
  const Value expanded = Settled(Expand(builder_.Constant(compact), value.shape()));
  return replacements_[id] = expanded.id();
}

TensorId Rewriter::Intern(TensorId constant) {
  const std::vector<Tensor>& tensors = builder_.graph().tensors;
  const Tensor& tensor = tensors[constant];
  const size_t hash = std::hash<std::string_view>()(BytesOf(tensor.value));
  const auto [begin, end] = constants_by_hash_.equal_range(hash);
  for (auto entry = begin; entry != end; ++entry) {
    const Tensor& other = tensors[entry->second];
    if (other.type() == tensor.type() && BytesOf(other.value) == BytesOf(tensor.value)) {
      return entry->second;
    }
  }
  constants_by_hash_.emplace(hash, constant);
  return constant;
}

void Rewriter::Replace(TensorId from, TensorId to) {
  replacements_[from] = to;
  const int readers = uses_[from];
  // The replaced node was itself one of the readers of an older value.
  int& uses = uses_[to];
  uses += to < from && uses > 0 ? readers - 1 : readers;
}

}  // namespace partita::frontend
