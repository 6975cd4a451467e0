#include <algorithm>
#include <array>
#include <string_view>

#include "frontend/passes/rules.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// Operators with no attribute that names a free extent, and no regard for global positions.
constexpr auto kShapeFreeOps = std::to_array<std::string_view>(
    {"Concat", "CumSum", "Gather", "GatherElements", "LayerNorm", "MatMul", "ReduceMax",
     "ReduceMin", "ReduceSum", "ScatterElements", "Slice", "Softmax", "Split", "TopIndices",
     "Transpose"});

Replacement ExpandedToOutputs(const Site& site, std::vector<Value> results) {
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = Expand(WithRank(results[i], site.outputs[i].rank()), site.outputs[i].shape());
  }
  return results;
}

// Matches runs of dimensions with equal products. Each must be broadcast wholly or not at all.
Replacement SinkThroughReshape(const Site& site, Value source) {
  const Shape from = site.inputs[0].shape();
  const Shape stored = source.shape();
  Shape to = site.outputs[0].shape();
  for (size_t i = 0, o = 0; i < from.size(); ++i) {
    if (from[i] == 1) continue;
    int64_t from_size = from[i];
    int64_t stored_size = stored[i];
    int64_t to_size = 1;
    const size_t first = o;
    while (from_size != to_size) {
      if (to_size < from_size) {
        to_size *= to[o++];
      } else {
        from_size *= from[++i];
        stored_size *= stored[i];
      }
    }
    if (stored_size == 1) {
      std::fill(to.begin() + first, to.begin() + o, 1);
    } else if (stored_size != from_size) {
      return {};
    }
  }
  return ExpandedToOutputs(site, {Reshape(source, to)});
}

// Choosing among equal elements needs no indices.
Replacement SinkThroughSelection(const Site& site, Value source) {
  if (site.op == "Slice" || site.op == "Split" || site.op == "Gather") {
    const int axis = site.attributes.Int("axis");
    Shape shape = source.shape();
    if (shape[axis] != 1) return {};
    shape.erase(shape.begin() + axis);
    shape.insert(shape.begin() + axis, site.outputs[0].rank() - shape.size(), 1);
    return ExpandedToOutputs(site, std::vector(site.outputs.size(), Reshape(source, shape)));
  }
  if (!InfoOf(site.op).SelectsFromFirstInput() || SizeOf(source) != 1) return {};
  return ExpandedToOutputs(site, std::vector(site.outputs.size(), Reshape(source, {})));
}

// If no input varies along a free factor, no output does.
Replacement SinkAlongFactors(Rewriter& rewriter, const Site& site,
                             const std::vector<Value>& sources) {
  const Graph& graph = sources[0].builder().graph();
  const Signature signature = InfoOf(site.op).Factors(TypesOf(graph, graph.nodes[site.id]));
  std::vector<bool> uniform(signature.factors.size());
  for (int f = 0; f < std::ssize(uniform); ++f) {
    uniform[f] = signature.factors[f].kind == FactorKind::kSplittable;
    for (const Signature::Operand& output : signature.outputs) {
      if (std::ranges::count(output, Signature::Dim{f}) != 1) uniform[f] = false;
    }
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    for (int d = 0; d < sources[i].rank(); ++d) {
      const Signature::Dim& dim = signature.inputs[i][d];
      if (dim.size() == 1 && sources[i].dim(d) == 1) continue;
      for (const int f : dim) uniform[f] = false;
    }
  }
  std::vector<Shape> shapes;
  bool shrinks = false;
  for (size_t i = 0; i < sources.size(); ++i) {
    Shape& shape = shapes.emplace_back(site.inputs[i].shape());
    for (size_t d = 0; d < shape.size(); ++d) {
      const Signature::Dim& dim = signature.inputs[i][d];
      if (dim.size() == 1 && uniform[dim[0]]) shape[d] = 1;
    }
    shrinks |= shape != site.inputs[i].shape();
  }
  if (!shrinks) return {};
  std::vector<Value> inputs;
  inputs.reserve(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) inputs.push_back(Expand(sources[i], shapes[i]));
  return ExpandedToOutputs(site, rewriter.Reapply(site, inputs));
}

}  // namespace

Replacement SinkExpands(Rewriter& rewriter, const Site& site) {
  std::vector<Value> sources;
  bool reads_broadcast = false;
  for (const Value& input : site.inputs) {
    sources.push_back(Unexpanded(input));
    reads_broadcast |= sources.back().id() != input.id();
  }
  if (!reads_broadcast) return {};
  if (site.op == "Expand") return ExpandedToOutputs(site, sources);
  if (site.op == "Reshape") return SinkThroughReshape(site, sources[0]);
  if (IsElementwise(site.op)) return ExpandedToOutputs(site, rewriter.Reapply(site, sources));
  if (std::ranges::count(kShapeFreeOps, site.op) == 0) return {};
  if (sources[0].id() != site.inputs[0].id()) {
    Replacement selected = SinkThroughSelection(site, sources[0]);
    if (!selected.empty()) return selected;
  }
  return SinkAlongFactors(rewriter, site, sources);
}

}  // namespace partita::frontend
