#include "api/train/checkpoint_contents.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <stdexcept>

#include "api/session/base_weights.h"
#include "io/safetensors.h"
#include "ops_info/step/optimizers/optimizer_info.h"
#include "ops_info/step/update_kind.h"
#include "runtime/checkpoint/tiling.h"

namespace partita {
namespace {

std::string OptimizerOf(const Job& job) {
  return InfoOf(job.options.optimizer).StoredName(MomentumOf(job.options) != 0);
}

std::vector<TensorId> ParametersOf(const Job& job) {
  return job.step.graph.TensorsOfKind(TensorKind::kParameter);
}

bool Trains(const Job& job, TensorId t) { return job.step.uses[t].has_gradient; }

int SlotsOf(const Job& job, TensorId t) {
  return 1 + (Trains(job, t) ? job.step.UpdateOf(t).moments() : 0);
}

bool IsFinite(const Array& values) {
  const auto finite = [](auto value) { return std::isfinite(value); };
  return values.dtype() == DType::kFloat64 ? std::ranges::all_of(values.values<double>(), finite)
                                           : std::ranges::all_of(values.values<float>(), finite);
}

}  // namespace

OwnShards FindOwnShards(const Session& session) {
  const StepGraph& step = session.job().step;
  OwnShards own;
  std::vector<int64_t> held(step.graph.tensors.size());
  for (const ParameterBuffers& buffers : session.executor().program().parameters) {
    held[buffers.tensor] = buffers.owner ? NumElements(buffers.state_shard.LocalShape()) : 0;
    if (held[buffers.tensor] > 0) own[buffers.tensor] = buffers.state_shard;
  }
  session.ranks()
      .everyone()
      .AllReduce(held.data(), held.size(), DType::kInt64, Reduction::kSum)
      ->Wait();
  for (const TensorId t : ParametersOf(session.job())) {
    if (session.base().checksums.contains(step.tensor(t).name)) {
      own.erase(t);
      continue;
    }
    const Shape& shape = step.tensor(t).shape;
    if (held[t] == NumElements(shape)) continue;
    PARTITA_CHECK(held[t] == 0);  // No operator reads it.
    if (session.ranks().is_first()) own[t] = Shard::Whole(shape);
  }
  return own;
}

Manifest DescribeJob(const Session& session, const OwnShards& own) {
  const Job& job = session.job();
  World& world = session.ranks().world();
  const std::vector<TensorId> parameters = ParametersOf(job);
  Manifest mine;
  for (const TensorId t : parameters) {
    Tiling& tiling = *mine.add_tilings();
    if (own.contains(t)) AddTile(own.at(t), world.rank(), tiling);
  }
  const std::vector<std::string> of_ranks = world.Exchange(mine.SerializeAsString());
  Manifest manifest;
  if (!session.ranks().is_first()) return manifest;

  std::vector<Tiling> tilings(parameters.size());
  for (const std::string& bytes : of_ranks) {
    Manifest theirs;
    PARTITA_CHECK(theirs.ParseFromString(bytes));
    for (size_t p = 0; p < tilings.size(); ++p) {
      if (tilings[p].tiles().empty()) *tilings[p].mutable_factors() = theirs.tilings(p).factors();
      tilings[p].mutable_tiles()->MergeFrom(theirs.tilings(p).tiles());
    }
  }
  manifest.set_model(job.model.path);
  manifest.set_model_fingerprint(job.model.fingerprint);
  manifest.set_optimizer(OptimizerOf(job));
  manifest.set_batch(job.batch);
  const BaseWeights& base = session.base();
  if (!base.checksums.empty()) {
    const bool is_path = !base.source.empty() && base.source != kRandomSource;
    manifest.set_base(is_path ? std::filesystem::absolute(base.source).string() : base.source);
    manifest.set_base_seed(base.seed);
  }
  std::map<std::string, int> known;
  for (size_t p = 0; p < parameters.size(); ++p) {
    const Tensor& tensor = job.step.tensor(parameters[p]);
    Manifest::Parameter& parameter = *manifest.add_parameters();
    parameter.set_name(tensor.name);
    parameter.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    parameter.set_trained(Trains(job, parameters[p]));
    if (const auto checksum = base.checksums.find(tensor.name); checksum != base.checksums.end()) {
      parameter.set_checksum(checksum->second.value());
      continue;
    }
    const auto [entry, is_new] = known.try_emplace(tilings[p].SerializeAsString(), known.size());
    if (is_new) *manifest.add_tilings() = std::move(tilings[p]);
    parameter.set_tiling(entry->second);
  }
  return manifest;
}

Manifest::File WriteOwnShards(const Session& session, const OwnShards& own,
                              const std::string& folder) {
  const Job& job = session.job();
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [t, shard] : own) {
    const Tensor& tensor = job.step.tensor(t);
    for (int slot = 0; slot < SlotsOf(job, t); ++slot) {
      entries.push_back(
          {StoredName(tensor.name, slot), AccumulatorOf(tensor.dtype), shard.LocalShape()});
    }
  }
  const std::string name = fmt::format("rank-{:05}.safetensors", session.ranks().world().rank());
  SafetensorsWriter writer(folder + "/" + name, entries);
  for (const auto& [t, shard] : own) {
    for (int slot = 0; slot < SlotsOf(job, t); ++slot) {
      const std::string stored_name = StoredName(job.step.tensor(t).name, slot);
      session.ReadState(t, slot, shard, [&](const Array& values) {
        if (Trains(job, t) && !IsFinite(values))
          throw std::runtime_error(
              fmt::format("'{}' is not finite. Try a lower `lr`", stored_name));
        writer.Append(stored_name, values);
      });
    }
  }
  writer.Commit();
  return DescribeFile(folder, name);
}

void RequireSameJob(const Job& job, const Manifest& manifest, const std::string& folder) {
  const auto refuse = [&](const std::string& difference) {
    throw InputError("{}: is {}. Give the job that wrote it, or name another `checkpoint`", folder,
                     difference);
  };
  const std::string another = fmt::format("of another model, {}", manifest.model());
  std::map<std::string, const Manifest::Parameter*> stored;
  for (const Manifest::Parameter& parameter : manifest.parameters())
    stored[parameter.name()] = &parameter;
  for (const TensorId t : ParametersOf(job)) {
    const Tensor& tensor = job.step.tensor(t);
    const auto entry = stored.extract(tensor.name);
    if (entry.empty()) refuse(fmt::format("{}, which has no '{}'", another, tensor.name));
    const Shape shape(entry.mapped()->shape().begin(), entry.mapped()->shape().end());
    if (shape != tensor.shape) {
      refuse(fmt::format("{}, whose '{}' is {}, not {}", another, tensor.name, ToString(shape),
                         ToString(tensor.shape)));
    }
    if (entry.mapped()->trained() != Trains(job, t)) {
      refuse(fmt::format("of a run in which '{}' {}", tensor.name,
                         Trains(job, t) ? "was frozen" : "trained"));
    }
  }
  if (!stored.empty())
    refuse(fmt::format("{}, which also has '{}'", another, stored.begin()->first));
  if (manifest.model_fingerprint() != job.model.fingerprint)
    refuse(another + ", which has the same parameters but other operators or settings");
  if (manifest.optimizer() != OptimizerOf(job)) {
    refuse(fmt::format("for the optimizer {}, not {}", manifest.optimizer(), OptimizerOf(job)));
  }
}

}  // namespace partita
