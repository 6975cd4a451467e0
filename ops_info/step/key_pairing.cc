#include "ops_info/step/key_pairing.h"

#include <algorithm>

#include "ops_info/op_names.h"

namespace partita {
namespace {

constexpr int kQueries = 0;
constexpr int kKeys = 1;
constexpr int kValues = 2;

bool IsAttention(const Node& node) {
  return node.op == ops::kAttention || node.op == ops::kAttentionGrad;
}

// The outermost factor of an operand's sequence, or kNone.
int OuterTokensOf(const FactoredType& type) {
  const auto found = std::ranges::find(type.factors, kTokensDim, &FactoredType::Factor::dim);
  return found == type.factors.end() ? kNone : static_cast<int>(found - type.factors.begin());
}

// The node's factor that splits its queries, or kNone.
int QueryFactorOf(const OperatorKind& kind, NodeId n) {
  const int tokens = OuterTokensOf(kind.InputType(kQueries));
  const NodeFactors::TensorMap& map = kind.factoring.nodes[n].inputs[kQueries];
  const auto found = std::ranges::find(map, tokens);
  return tokens == kNone || found == map.end() ? kNone : static_cast<int>(found - map.begin());
}

bool IsCutAsQueries(const OperatorKind& kind, int input) {
  const auto length = [&](int i) {
    return kind.graph.tensors[kind.node().inputs[i]].shape[kTokensDim];
  };
  const auto outer = [&](int i) {
    return kind.InputType(i).factors[OuterTokensOf(kind.InputType(i))];
  };
  return length(input) == length(kQueries) && outer(input).extent == outer(kQueries).extent &&
         outer(input).role != Role::kBatch && outer(kQueries).role != Role::kBatch;
}

}  // namespace

void PairKeysWithQueries(OperatorKind& kind) {
  if (QueryFactorOf(kind, 0) == kNone || !IsCutAsQueries(kind, kKeys) ||
      !IsCutAsQueries(kind, kValues)) {
    return;
  }
  for (NodeId n = 0; n < std::ssize(kind.graph.nodes); ++n) {
    const Node& node = kind.graph.nodes[n];
    if (!IsAttention(node)) continue;
    const int factor = QueryFactorOf(kind, n);
    PARTITA_CHECK(factor != kNone);
    NodeFactors& factors = kind.factoring.nodes[n];
    for (const int i : {kKeys, kValues}) {
      factors.inputs[i][factor] = OuterTokensOf(kind.factoring.tensors[node.inputs[i]]);
      if (node.op == ops::kAttentionGrad)
        factors.outputs[i][factor] = OuterTokensOf(kind.factoring.tensors[node.outputs[i]]);
    }
  }
}

int PairedSequenceOf(const OperatorKind& kind, NodeId n) {
  if (!IsAttention(kind.graph.nodes[n])) return kNone;
  const int factor = QueryFactorOf(kind, n);
  return factor != kNone && kind.factoring.nodes[n].inputs[kKeys][factor] != kNone ? factor : kNone;
}

}  // namespace partita
