#include "frontend/lora/add_adapters.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "frontend/lora/linear_layers.h"
#include "frontend/lora/peft_config.h"
#include "frontend/lora/peft_folder.h"
#include "frontend/stable_hash.h"
#include "frontend/trainable.h"
#include "io/glob.h"
#include "ops_info/ops/equation.h"
#include "ops_info/ops/functions.h"
#include "ops_info/step/low_rank.h"

namespace partita {
namespace {

// Far past the streams of any model's own dropout.
constexpr int64_t kFirstStream = int64_t{1} << 30;

bool IsNamedBy(const std::string& target, const LinearLayer& layer) {
  if (target == "all-linear") return layer.is_adapted_by_default;
  const std::vector<std::string> globs = {target, "*." + target};
  return MatchesAnyGlob(globs, layer.module) || MatchesAnyGlob(globs, layer.weight);
}

// Such as "its linear layers end in down_proj, gate_proj".
std::string DescribeLayers(const std::vector<LinearLayer>& layers) {
  constexpr size_t kMostShown = 12;
  std::set<std::string> endings;
  for (const LinearLayer& layer : layers) {
    if (endings.size() < kMostShown)
      endings.insert(layer.module.substr(layer.module.rfind('.') + 1));
  }
  return layers.empty() ? "it has no product with a two-dimensional parameter"
                        : fmt::format("its layers' names end in {}", fmt::join(endings, ", "));
}

Adapters NewAdapters(const Model& model, const LoraOptions& options) {
  if (*options.rank < 1 || *options.rank > lora::kMostRank)
    throw InputError("`lora` is {}; it must be from 1 to {}", *options.rank, lora::kMostRank);
  const std::vector<LinearLayer> layers = lora::FindLinearLayers(model);
  for (const std::string& target : options.targets) {
    if (std::ranges::any_of(layers, [&](const auto& layer) { return IsNamedBy(target, layer); }))
      continue;
    throw InputError("{}: `lora-targets` '{}' matches no linear layer; {}", model.path, target,
                     DescribeLayers(layers));
  }
  Adapters adapters{.rank_stabilized = options.rank_stabilized};
  for (const LinearLayer& layer : layers) {
    const auto names_it = [&](const std::string& target) { return IsNamedBy(target, layer); };
    if (options.targets.empty() ? layer.is_adapted_by_default
                                : std::ranges::any_of(options.targets, names_it)) {
      adapters.all.push_back({layer, *options.rank, options.alpha.value_or(lora::kDefaultAlpha)});
    }
  }
  if (adapters.all.empty()) {
    throw InputError("{}: has no linear layer besides a head, unless `lora-targets` names one; {}",
                     model.path, DescribeLayers(layers));
  }
  return adapters;
}

// A setting may repeat what the folder says.
void RequireSameSettings(const LoraOptions& options, const Adapters& adapters) {
  const auto refuse = [&](const char* setting) {
    throw InputError("`adapter` {} has settings of its own, from which {} differs; leave that out",
                     options.folder, setting);
  };
  if (options.rank_stabilized && !adapters.rank_stabilized) refuse("`rslora`");
  for (const Adapter& adapter : adapters.all) {
    if (options.rank && options.rank != adapter.rank) refuse("`lora`");
    if (options.alpha && options.alpha != adapter.alpha) refuse("`lora-alpha`");
  }
  if (options.targets.empty()) return;
  const auto layer_of = [](const Adapter& adapter) { return adapter.layer.weight; };
  const Adapters named = NewAdapters(adapters.base, {.rank = 1, .targets = options.targets});
  if (!std::ranges::equal(named.all, adapters.all, {}, layer_of, layer_of))
    refuse("`lora-targets`");
}

// Adds the branches at the graph's end, and then moves each to its layer.
class BranchBuilder {
 public:
  BranchBuilder(const Graph& graph, double dropout)
      : base_(graph), builder_(graph), dropout_(dropout), replaced_(graph.tensors.size()) {
    std::iota(replaced_.begin(), replaced_.end(), 0);
  }

  void Add(const Adapter& adapter, double scale) {
    const LinearLayer& layer = adapter.layer;
    const Value down = builder_.Parameter(adapter.DownName(), {adapter.rank, layer.inputs});
    const Value up = builder_.Parameter(adapter.UpName(), {layer.outputs, adapter.rank});
    for (const NodeId product : layer.products) AddBranch(product, down, up, scale);
  }

  // A branch runs before its layer, whose product then adds to the branch's result while it waits
  // for no memory, and still takes its own bias and activation.
  Graph Finish() && {
    Graph graph = std::move(builder_).Finish();
    std::vector<Node> nodes = std::exchange(graph.nodes, {});
    const auto follow = [&](TensorId& t) { t = t < std::ssize(replaced_) ? replaced_[t] : t; };
    const auto place = [&](NodeId n) {
      for (const TensorId t : nodes[n].outputs) graph.tensors[t].producer = graph.nodes.size();
      graph.nodes.push_back(std::move(nodes[n]));
    };
    const auto place_after_sums = [&](NodeId n) {
      std::ranges::for_each(nodes[n].inputs, follow);
      place(n);
    };
    for (NodeId n = 0; n < std::ssize(base_.nodes); ++n) {
      const auto branch = branches_.find(n);
      if (branch == branches_.end()) {
        place_after_sums(n);
        continue;
      }
      for (NodeId own = branch->second.first; own < branch->second.sum; ++own)
        place_after_sums(own);
      place_after_sums(n);
      place(branch->second.sum);
    }
    std::ranges::for_each(graph.outputs, follow);
    for (StateUpdate& update : graph.updates) follow(update.value);
    return graph;
  }

 private:
  struct Branch {
    NodeId first = kNone;
    NodeId sum = kNone;  // The last.
  };

  void AddBranch(NodeId n, Value down, Value up, double scale) {
    const Node& node = base_.nodes[n];
    const lora::LinearProduct product = *lora::AsLinearProduct(base_, node);
    const std::string scope = node.name.substr(0, node.name.rfind('/'));
    const auto apply = [&](const char* name, const char* op, const std::vector<Value>& inputs,
                           Attributes attributes = {}) {
      return builder_.ApplyLike({scope + "/lora_" + name, op, std::move(attributes)}, inputs)[0];
    };
    // The rank stands where the layer's outputs do.
    char rank = 'r';
    for (char other = 'A'; HasLetter(product.data_letters + product.output, rank); ++other)
      rank = other;
    std::string thin = product.result_letters;
    std::ranges::replace(thin, product.output, rank);
    const auto equation = [](const std::string& from, char rows, char columns,
                             const std::string& to) {
      return Attributes{{"equation", fmt::format("{},{}{}->{}", from, rows, columns, to)},
                        {kLowRank, 1}};
    };

    const NodeId first = builder_.graph().nodes.size();
    Value x = builder_.ValueOf(product.data);
    if (dropout_ > 0) {
      x = apply("dropout", "Dropout", {x, builder_.RandomKey()},
                {{"rate", dropout_}, {"stream", kFirstStream + std::ssize(branches_)}});
    }
    x = apply("A", "MatMul", {x, down}, equation(product.data_letters, rank, product.input, thin));
    if (scale != 1) x = apply("scale", "Mul", {x, ScalarLike(x, scale)}, {{kLowRank, 1}});
    x = apply("B", "MatMul", {x, up}, equation(thin, product.output, rank, product.result_letters));
    const Value sum = apply("sum", "Add", {builder_.ValueOf(node.outputs[0]), x});
    replaced_[node.outputs[0]] = sum.id();
    branches_[n] = {first, sum.tensor().producer};
  }

  const Graph& base_;
  GraphBuilder builder_;
  const double dropout_;
  std::vector<TensorId> replaced_;  // What stands for each of the base's tensors.
  std::map<NodeId, Branch> branches_;
};

void FreezeBase(const std::vector<std::string>& unfrozen, Model& model) {
  for (StoredTensorNote& note : model.stored) {
    if (!note.trained || MatchesAnyGlob(unfrozen, note.name)) continue;
    note.trained = false;
    note.reason = "only the adapters train";
  }
  for (Tensor& tensor : model.graph.tensors)
    tensor.trainable = tensor.trainable && MatchesAnyGlob(unfrozen, tensor.name);
}

// A starts as PyTorch's Linear does, within 1 / sqrt(inputs) of zero, and B at zero.
void DescribeParameters(const Adapter& adapter, Model& model) {
  const LinearLayer& layer = adapter.layer;
  model.initializations[adapter.DownName()] = {.deviation = 1 / std::sqrt(3.0 * layer.inputs),
                                               .is_uniform = true};
  model.initializations[adapter.UpName()] = {};
  model.stored.push_back({adapter.DownName(), {adapter.rank, layer.inputs}, true, "an adapter"});
  model.stored.push_back({adapter.UpName(), {layer.outputs, adapter.rank}, true, "an adapter"});
}

}  // namespace

bool WantsAdapters(const LoraOptions& options) {
  if (options.rank || !options.folder.empty()) return true;
  for (const auto& [is_given, setting] : {std::pair{options.alpha.has_value(), "`lora-alpha`"},
                                          {options.dropout.has_value(), "`lora-dropout`"},
                                          {!options.targets.empty(), "`lora-targets`"},
                                          {options.rank_stabilized, "`rslora`"}}) {
    if (is_given) throw InputError("{} is for adapters; give their rank with `lora`", setting);
  }
  return false;
}

Model WithAdapters(Model model, const ModelOptions& options) {
  const LoraOptions& lora = options.lora;
  Adapters adapters = lora.folder.empty() ? NewAdapters(model, lora)
                                          : ReadPeftFolder(lora.folder, model, model.warnings);
  adapters.base = model;
  if (!lora.folder.empty()) RequireSameSettings(lora, adapters);
  if (adapters.dropout > 0) adapters.dropout = options.dropout.value_or(adapters.dropout);
  adapters.dropout = lora.dropout.value_or(adapters.dropout);
  if (!(adapters.dropout >= 0 && adapters.dropout < 1))
    throw InputError("`lora-dropout` is {}; it must be at least 0 and below 1", adapters.dropout);

  FreezeBase(options.unfreeze, model);
  BranchBuilder branches(model.graph, options.training ? adapters.dropout : 0);
  std::string identity = model.fingerprint;
  for (const Adapter& adapter : adapters.all) {
    const double scale = adapters.ScaleOf(adapter);
    branches.Add(adapter, scale);
    DescribeParameters(adapter, model);
    identity += fmt::format(" {} {} {}", adapter.layer.module, adapter.rank, scale);
  }
  model.graph = std::move(branches).Finish();
  model.fingerprint = fmt::format("{:016x}", StableHash(identity));
  ApplyFreezing(options, model);
  model.adapters = std::make_shared<const Adapters>(std::move(adapters));
  return model;
}

}  // namespace partita
