#include "program/plan/plan_file.h"

#include <algorithm>
#include <array>
#include <map>

#include "program/plan/plan_check.h"
#include "proto/plan.pb.h"
#include "proto/text_format.h"

namespace partita {
namespace {

constexpr uint32_t kPlanVersion = 1;
constexpr std::array<std::string_view, 3> kRecomputeNames = {"", "needed", "whole"};

proto::Plan ParseText(const std::string& text) {
  proto::Plan stored;
  const std::string error = ParseStored(text, kPlanVersion, stored);
  if (!error.empty()) throw InputError("{}", error);
  return stored;
}

void StoreStage(const Stage& stage, const StageLayouts& layouts, const StepGraph& step,
                proto::Stage& stored) {
  stored.mutable_ranks()->Add(stage.ranks.begin(), stage.ranks.end());
  stored.mutable_mesh()->Add(stage.mesh.shape().begin(), stage.mesh.shape().end());
  for (const auto& [t, layout] : layouts.shared) {
    proto::SharedTensor& shared = *stored.add_shared();
    shared.set_name(step.tensor(t).name);
    shared.set_layout(ToString(layout, stage.mesh));
  }
  for (const auto& [t, own] : layouts.parameters) {
    proto::ParameterPlan& parameter = *stored.add_parameters();
    parameter.set_name(step.tensor(t).name);
    parameter.set_use(ToString(own.use, stage.mesh));
    parameter.set_storage(ToString(own.storage, stage.mesh));
    parameter.set_gradient(ToString(own.gradient, stage.mesh));
    parameter.set_state(ToString(own.state, stage.mesh));
    parameter.set_state_on_host(own.state_on_host);
  }
}

void CheckSubject(const proto::Plan& stored, const StepGraph& step, const PlanSubject& subject) {
  const auto require = [](std::string_view what, const auto& planned, const auto& given) {
    if (planned != given) {
      throw InputError("the plan is for {} {}, but this job's is {}: plan again, or change the job",
                       what, planned, given);
    }
  };
  if (stored.model_fingerprint() != subject.fingerprint) {
    throw InputError(
        "the plan is for another model: {} with fingerprint {}, not {} with {}. Plan again with "
        "this job's settings, as adapters change a model too",
        stored.model(), stored.model_fingerprint(), subject.model, subject.fingerprint);
  }
  require("a rank count of", stored.ranks(), subject.ranks);
  require("a batch of", stored.batch(), subject.batch);
  require("the loss", stored.loss(), subject.loss);
  require("the precision", stored.precision(), subject.precision);
  for (const proto::Input& input : stored.inputs()) {
    const auto tensor = std::ranges::find(step.graph.tensors, input.name(), &Tensor::name);
    if (tensor == step.graph.tensors.end()) continue;
    require(fmt::format("'{}' with a shape of", input.name()),
            ToString(Shape(input.shape().begin(), input.shape().end())), ToString(tensor->shape));
  }
}

class PlanReader {
 public:
  PlanReader(const proto::Plan& stored, const StepGraph& step) : stored_(stored), step_(step) {
    for (TensorId t = 0; t < std::ssize(step.root); ++t) {
      if (step.root[t] == t && !step.IsFree(t)) tensors_[step.tensor(t).name] = t;
    }
  }

  Plan Read() {
    plan_ = {stored_.ranks(), stored_.batch(), stored_.microbatches(),
             ParseSchedule(stored_.schedule())};
    plan_.chunk_stages.assign(stored_.chunk_stages().begin(), stored_.chunk_stages().end());
    std::vector<Stage> stages;
    for (const proto::Stage& stage : stored_.stages()) stages.push_back(ReadStage(stage));
    plan_.devices = DeviceManager(std::move(stages));
    for (const int stage : plan_.chunk_stages) {
      if (stage < 0 || stage >= stored_.stages_size())
        throw InputError("chunk_stages names stage {}, which it lacks", stage);
    }
    ReadOperators();
    if (stored_.exchange_capacity() != 0) plan_.exchange.capacity = stored_.exchange_capacity();
    plan_.exchange.overlaps = stored_.exchange_overlap();
    plan_.tp_overlap = stored_.tp_overlap();
    CheckPlan(step_, plan_);
    return std::move(plan_);
  }

 private:
  Stage ReadStage(const proto::Stage& stored) {
    double size = 1;
    for (const int axis : stored.mesh()) size *= axis < 2 ? 0 : axis;
    if (stored.mesh_size() > kMaxAxes || size != stored.ranks_size() || size == 0) {
      throw InputError(
          "stage {}'s mesh needs at most {} axes, each of 2 or more, that multiply to its {} ranks",
          plan_.layouts.size(), kMaxAxes, stored.ranks_size());
    }
    Stage stage{{stored.ranks().begin(), stored.ranks().end()},
                Mesh({stored.mesh().begin(), stored.mesh().end()})};
    StageLayouts& layouts = plan_.layouts.emplace_back();
    for (const proto::SharedTensor& shared : stored.shared()) {
      const TensorId t = TensorNamed(shared.name(), /*is_parameter=*/false);
      RequireNew(layouts.shared, t);
      layouts.shared[t] = LayoutOf(t, shared.layout(), stage.mesh);
    }
    for (const proto::ParameterPlan& parameter : stored.parameters()) {
      const TensorId t = TensorNamed(parameter.name(), /*is_parameter=*/true);
      RequireNew(layouts.parameters, t);
      layouts.parameters[t] = {
          LayoutOf(t, parameter.use(), stage.mesh), LayoutOf(t, parameter.storage(), stage.mesh),
          LayoutOf(t, parameter.gradient(), stage.mesh), LayoutOf(t, parameter.state(), stage.mesh),
          parameter.state_on_host()};
    }
    return stage;
  }

  void RequireNew(const auto& of_stage, TensorId t) const {
    if (of_stage.contains(t))
      throw InputError("stage {} has '{}' twice", plan_.layouts.size() - 1, step_.tensor(t).name);
  }

  TensorId TensorNamed(const std::string& name, bool is_parameter) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || step_.IsParameter(found->second) != is_parameter) {
      throw InputError("it names the {} '{}', which this job lacks",
                       is_parameter ? "parameter" : "tensor", name);
    }
    return found->second;
  }

  Layout LayoutOf(TensorId t, const std::string& text, const Mesh& mesh) const {
    std::vector<std::string> names;
    for (size_t f = 0; f < step_.types[t].factors.size(); ++f) names.push_back(std::to_string(f));
    return ParseLayout(text, mesh, names, step_.tensor(t).name);
  }

  void ReadOperators() {
    std::map<std::string, const proto::OperatorPlan*> by_name;
    for (const proto::OperatorPlan& op : stored_.operators()) {
      if (!by_name.emplace(op.name(), &op).second)
        throw InputError("it has the operator '{}' twice", op.name());
    }
    for (OperatorId id = 0; id < std::ssize(step_.operators); ++id) {
      const std::string& name = step_.operators[id].name;
      const auto entry = by_name.extract(name);
      if (entry.empty()) throw InputError("it omits the operator '{}'", name);
      const proto::OperatorPlan& op = *entry.mapped();
      const auto recompute = std::ranges::find(kRecomputeNames, op.recompute());
      if (op.chunk() < 0 || op.chunk() >= plan_.chunks() || recompute == kRecomputeNames.end()) {
        throw InputError(
            "'{}' needs a chunk below {}, and a recompute of nothing, 'needed' or 'whole'", name,
            plan_.chunks());
      }
      const Mesh& mesh = plan_.devices.stages()[plan_.chunk_stages[op.chunk()]].mesh;
      plan_.operators.push_back(
          {op.chunk(), ParseLayout(op.strategy(), mesh, step_.KindOf(id).factors().names, name),
           static_cast<Recompute>(recompute - kRecomputeNames.begin())});
      plan_.operators.back().offload = op.offload();
      if (op.slices() != 0) plan_.operators.back().slices = op.slices();
    }
    if (!by_name.empty()) {
      throw InputError("it names the operator '{}', which this job lacks", by_name.begin()->first);
    }
  }

  const proto::Plan& stored_;
  const StepGraph& step_;
  std::map<std::string, TensorId> tensors_;
  Plan plan_;
};

template <typename Function>
auto NamingSource(const std::string& source, const Function& function) {
  try {
    return function();
  } catch (const InputError& error) {
    throw InputError("{}: {}", source, error.what());
  }
}

}  // namespace

std::string PrintPlan(const Plan& plan, const StepGraph& step, const PlanSubject& subject) {
  proto::Plan stored;
  stored.set_version(kPlanVersion);
  stored.set_model(subject.model);
  stored.set_model_fingerprint(subject.fingerprint);
  stored.set_ranks(plan.ranks);
  stored.set_batch(plan.batch);
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kInput)) {
    proto::Input& input = *stored.add_inputs();
    input.set_name(step.tensor(t).name);
    input.mutable_shape()->Add(step.tensor(t).shape.begin(), step.tensor(t).shape.end());
  }
  stored.set_loss(subject.loss);
  stored.set_precision(subject.precision);
  stored.set_microbatches(plan.microbatches);
  stored.set_schedule(NameOf(plan.schedule));
  stored.mutable_chunk_stages()->Add(plan.chunk_stages.begin(), plan.chunk_stages.end());
  for (size_t s = 0; s < plan.layouts.size(); ++s)
    StoreStage(plan.devices.stages()[s], plan.layouts[s], step, *stored.add_stages());
  for (OperatorId id = 0; id < std::ssize(plan.operators); ++id) {
    proto::OperatorPlan& op = *stored.add_operators();
    op.set_name(step.operators[id].name);
    op.set_chunk(plan.operators[id].chunk);
    op.set_offload(plan.operators[id].offload);
    op.set_strategy(ToString(plan.operators[id].strategy,
                             plan.devices.stages()[plan.StageOf(id)].mesh,
                             step.KindOf(id).factors().names));
    op.set_recompute(kRecomputeNames[static_cast<int>(plan.operators[id].recompute)]);
    if (plan.operators[id].slices > 1) op.set_slices(plan.operators[id].slices);
  }
  stored.set_tp_overlap(plan.tp_overlap);
  if (HasExchange(step, plan)) {
    stored.set_exchange_capacity(plan.exchange.capacity);
    stored.set_exchange_overlap(plan.exchange.overlaps);
  }
  return PrintStored(stored);
}

Plan ParsePlan(const std::string& text, const std::string& source, const StepGraph& step,
               const PlanSubject& subject) {
  return NamingSource(source, [&] {
    const proto::Plan stored = ParseText(text);
    CheckSubject(stored, step, subject);
    try {
      return PlanReader(stored, step).Read();
    } catch (const InputError& error) {
      throw InputError("{}. Correct it, or plan again with this job's settings", error.what());
    }
  });
}

int StoredMicrobatches(const std::string& text, const std::string& source) {
  return NamingSource(source, [&] { return ParseText(text).microbatches(); });
}

bool StoredWithInput(const std::string& text, const std::string& source, std::string_view input) {
  const proto::Plan stored = NamingSource(source, [&] { return ParseText(text); });
  return std::ranges::any_of(stored.inputs(),
                             [&](const proto::Input& one) { return one.name() == input; });
}

bool StoredWithScope(const std::string& text, const std::string& source, std::string_view scope) {
  const proto::Plan stored = NamingSource(source, [&] { return ParseText(text); });
  return std::ranges::any_of(stored.operators(), [&](const proto::OperatorPlan& op) {
    return op.name().starts_with(scope);
  });
}

}  // namespace partita
