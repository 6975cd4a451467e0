#include "frontend/onnx/convert.h"

#include <filesystem>
#include <memory>
#include <set>
#include <utility>

#include "frontend/onnx/export_changes.h"
#include "frontend/onnx/fingerprint.h"
#include "frontend/onnx/lower_graph.h"
#include "frontend/onnx/roles.h"
#include "frontend/onnx/size_limits.h"
#include "frontend/passes/masks.h"
#include "frontend/passes/optimize.h"
#include "frontend/passes/parameter_roles.h"
#include "frontend/trainable.h"
#include "io/array_reader.h"
#include "ops_info/attention_description.h"

namespace partita::frontend {
namespace {

using Initializers = std::map<std::string, OnnxTensor>;

bool IsAbsent(const OnnxTensor& tensor) {
  std::error_code error;
  return !tensor.values && !std::filesystem::exists(tensor.stored.path, error);
}

// A fixed tensor that fails this stays a parameter, to be read shard by shard when the job runs.
bool CanBeConstant(const OnnxTensor& tensor) {
  return !IsAbsent(tensor) &&
         (!IsFloat(tensor.stored.dtype) || NumElements(tensor.stored.shape) <= kMaxFoldedElements);
}

// A bias that differs from query to query may hide later tokens in a way that is not recognised.
AttentionReach ReachOfBias(Value bias) {
  if (bias.dim(2) == 1) return AttentionReach::kBidirectional;
  return HidesLaterKeys(bias) ? AttentionReach::kCausal : AttentionReach::kUnknown;
}

AttentionReach ReachOf(Graph graph) {
  GraphBuilder builder(std::move(graph));
  std::set<AttentionReach> reaches;
  std::set<TensorId> biases;
  for (const Node& node : builder.graph().nodes) {
    if (node.op != "Attention") continue;
    const AttentionForm form = AttentionFormOf(node.attributes);
    const std::optional<int> bias = form.InputsOf({}).bias;
    if (form.mask.causal) {
      reaches.insert(AttentionReach::kCausal);
    } else if (!bias) {
      reaches.insert(AttentionReach::kBidirectional);
    } else if (!reaches.contains(AttentionReach::kUnknown) &&
               biases.insert(node.inputs[*bias]).second) {
      reaches.insert(ReachOfBias(builder.ValueOf(node.inputs[*bias])));
    }
  }
  return reaches.size() == 1 ? *reaches.begin() : AttentionReach::kUnknown;
}

class Converter {
 public:
  Converter(const OnnxModel& source, const ModelOptions& options)
      : source_(source), options_(options), verdicts_(JudgeInitializers(source, options)) {
    for (const OnnxTensor& tensor : source.graph.initializers) {
      initializers_[tensor.stored.name] = tensor;
    }
    model_.path = source.path;
    model_.output_names = source.graph.outputs;
    model_.fingerprint = FingerprintOf(source);
  }

  void BuildGraph(const std::vector<Shape>& input_shapes) {
    GraphBuilder builder;
    Rewriter rewriter(builder, SimplifyingRules());
    LoweringState state{builder, rewriter, options_,
                        [this](const Tensor& parameter) { return TakeAsSetting(parameter.name); }};
    for (const Value& output : LowerGraph(source_.graph, AddLeaves(builder, input_shapes), state)) {
      builder.Output(output);
    }
    if (options_.training && options_.dropout > 0 && state.dropout_nodes == 0) {
      throw InputError(
          "`dropout` has nothing to set, as the model has no Dropout node; exporters drop them "
          "from a model in eval mode or with a rate of 0, so write it with partita.export, or "
          "leave `dropout` out");
    }
    Graph graph = rewriter.Finish();
    // A statistic may reach its BatchNorm by way of nodes that vanish, such as a Cast.
    for (const StateUpdate& update : graph.updates) {
      verdicts_[graph.tensors[update.parameter].name].MakeStatistic();
    }
    FixPresumedParameters(graph);
    if (!options_.fuse_attention) model_.reach = ReachOf(Optimize(graph));
    model_.graph = Optimize(std::move(graph), options_.fuse_attention, !options_.as_exported);
    if (options_.fuse_attention) model_.reach = ReachOf(model_.graph);
    NameOutputs();
  }

  Model Finish() && {
    DecideTraining();
    if (options_.training) {
      auto [folds, warnings] = FindExportChanges(source_, verdicts_, model_.stored);
      model_.folds = std::move(folds);
      model_.warnings.insert(model_.warnings.begin(), warnings.begin(), warnings.end());
    }
    model_.initializations = InitializationsByUse(model_.graph);
    for (auto& [name, initialization] : model_.initializations) {
      // In place of an absent table: indices that are in range, and a mask that hides nothing.
      const DType dtype = initializers_.at(name).stored.dtype;
      if (!IsFloat(dtype)) initialization = {.mean = dtype == DType::kBool ? 1.0 : 0.0};
    }
    model_.weights = MakeReader();
    return std::move(model_);
  }

 private:
  std::map<std::string, Value> AddLeaves(GraphBuilder& builder, const std::vector<Shape>& shapes) {
    std::map<std::string, Value> leaves;
    for (size_t i = 0; i < shapes.size(); ++i) {
      const std::string& name = source_.inputs[i].name;
      RequireSaneShape(shapes[i]);
      leaves[name] = builder.Input(name, source_.input_types[i], shapes[i]);
    }
    std::vector<std::string> unread;
    for (const OnnxTensor& tensor : source_.graph.initializers) {
      const StoredArray& stored = tensor.stored;
      if (RoleOf(stored.name) == Role::kConstant) {
        if (CanBeConstant(tensor) || NumElements(stored.shape) == 0) continue;
        if (IsAbsent(tensor)) unread.push_back(stored.name);
      }
      leaves[stored.name] =
          Cast(builder.Parameter(stored.name, stored.shape, false), GraphTypeOf(stored.dtype));
    }
    if (!unread.empty()) {
      model_.warnings.push_back(fmt::format(
          "{} is absent, and holds constants such as '{}'; a plan made without them may not fit "
          "the model with them",
          initializers_.at(unread[0]).stored.path, unread[0]));
    }
    return leaves;
  }

  Role RoleOf(const std::string& name) const {
    const auto found = verdicts_.find(name);
    return found == verdicts_.end() ? Role::kConstant : found->second.role;
  }

  // An operator needs the tensor's values to be built, as Resize does its scales.
  std::optional<Array> TakeAsSetting(const std::string& name) {
    const Role role = RoleOf(name);
    if (role != Role::kConstant && role != Role::kPresumedParameter) return std::nullopt;
    if (role == Role::kPresumedParameter) verdicts_[name] = {Role::kConstant, "a setting"};
    return initializers_.at(name).ReadWhole().CastTo(DType::kFloat32);
  }

  // What no output's gradient reaches is a table or a mask after all.
  void FixPresumedParameters(Graph& graph) {
    const std::vector<bool> reached = ReachedByGradient(graph, graph.outputs);
    for (const TensorId id : graph.TensorsOfKind(TensorKind::kParameter)) {
      Tensor& tensor = graph.tensors[id];
      if (RoleOf(tensor.name) == Role::kPresumedParameter && !reached[id]) {
        verdicts_[tensor.name] = {Role::kConstant, "no gradient reaches it"};
      }
      const OnnxTensor& stored = initializers_.at(tensor.name);
      if (RoleOf(tensor.name) != Role::kConstant || !CanBeConstant(stored)) continue;
      tensor.kind = TensorKind::kConstant;
      tensor.value = stored.ReadWhole();
    }
  }

  void NameOutputs() {
    Graph& graph = model_.graph;
    std::set<std::string> taken;
    for (const Tensor& tensor : graph.tensors) taken.insert(tensor.name);
    for (const Node& node : graph.nodes) taken.insert(node.name);
    for (int i = std::ssize(graph.outputs) - 1; i >= 0; --i) {
      Tensor& tensor = graph.tensors[graph.outputs[i]];
      const bool has_own_name =
          tensor.kind == TensorKind::kInput || tensor.kind == TensorKind::kParameter;
      const std::string& name = source_.graph.outputs[i];
      if (!has_own_name && taken.insert(name).second) tensor.name = name;
    }
  }

  void DecideTraining() {
    Graph& graph = model_.graph;
    const std::vector<bool> reached = ReachedByGradient(graph, {graph.outputs[0]});
    std::map<std::string, TensorId> parameters;
    for (const TensorId id : graph.TensorsOfKind(TensorKind::kParameter)) {
      parameters[graph.tensors[id].name] = id;
    }
    for (const OnnxTensor& tensor : source_.graph.initializers) {
      const auto verdict = verdicts_.find(tensor.stored.name);
      if (verdict == verdicts_.end()) continue;
      StoredTensorNote note{tensor.stored.name, tensor.stored.shape, false, verdict->second.reason};
      const Role role = verdict->second.role;
      if (role == Role::kParameter || role == Role::kPresumedParameter) {
        const TensorId id = parameters.at(note.name);
        note.trained = graph.tensors[id].trainable = reached[id];
        if (!note.trained) note.reason = "no gradient reaches it from the first output";
      }
      model_.stored.push_back(std::move(note));
    }
    const std::vector<StoredTensorNote> before = model_.stored;
    ModelOptions renamed = options_;
    renamed.freeze = WithRenamedMatches(options_.freeze, verdicts_);
    renamed.unfreeze = WithRenamedMatches(options_.unfreeze, verdicts_);
    ApplyFreezing(renamed, model_);
    // Whatever `unfreeze` can make train was a parameter from the start.
    for (size_t i = 0; i < before.size(); ++i) {
      if (before[i].trained || !model_.stored[i].trained) continue;
      model_.stored[i] = before[i];
      graph.tensors[parameters.at(before[i].name)].trainable = false;
    }
  }

  WeightReader MakeReader() {
    std::erase_if(initializers_,
                  [&](const auto& entry) { return !model_.initializations.contains(entry.first); });
    return [tensors = std::make_shared<const Initializers>(std::move(initializers_)),
            path = source_.path,
            reader = std::make_shared<ArrayReader>()](const std::string& name, const Shard& shard) {
      const auto found = tensors->find(name);
      if (found == tensors->end()) throw InputError("{}: no parameter is named '{}'", path, name);
      const OnnxTensor& tensor = found->second;
      const Array values =
          tensor.values ? ExtractShard(*tensor.values, shard) : reader->Read(tensor.stored, shard);
      return IsFloat(values.dtype()) ? values : values.CastTo(DType::kFloat32);
    };
  }

  const OnnxModel& source_;
  const ModelOptions& options_;
  Verdicts verdicts_;
  Initializers initializers_;
  Model model_;
};

}  // namespace

Model ConvertOnnx(const OnnxModel& source, const std::vector<Shape>& input_shapes,
                  const ModelOptions& options) {
  RequireSupportedOps(source);
  Converter converter(source, options);
  try {
    converter.BuildGraph(input_shapes);
  } catch (const InputError& error) {
    throw InputError("{}: {}", source.path, error.what());
  }
  return std::move(converter).Finish();
}

}  // namespace partita::frontend
