#include "api/session.h"

#include <algorithm>
#include <utility>

#include "api/agreement.h"
#include "frontend/weights.h"
#include "io/byte_size.h"
#include "planner/summary.h"
#include "program/lowering.h"
#include "runtime/shard_overlap.h"

namespace partita {

Session::Session(const Ranks& ranks, const RunOptions& options, const Purpose& purpose,
                 const std::optional<RunningDevice>& device)
    : ranks_(ranks), seed_(options.seed) {
  WeightReader weights;
  ranks.Together([&] {
    job_ = LoadJob(options.job, purpose, FixedMicrobatches(options.planning));
    if (!options.defer_weights) weights = ChooseWeights(options);
  });
  RequireAgreement(ranks, FactsOf(job_, options));
  for (const std::string& warning : job_.warnings) ranks.Warn(warning);
  for (const TensorId t : job_.step.graph.TensorsOfKind(TensorKind::kParameter))
    parameters_[job_.step.tensor(t).name] = t;
  device_ = device ? *device : OpenDevice(ranks, options.device, options.job.precision);
  MakePlan(options);
  ranks.Together([&] {
    Program program =
        std::move(Lower(job_.step, plan_, cluster_, job_.lowering, {ranks.world().rank()})[0]);
    executor_ = std::make_unique<Executor>(std::move(program), backend(),
                                           job_.step.types[job_.step.loss_sum].dtype);
  });
  executor_->Connect(ranks.world());
  if (weights) LoadWeights(weights);
}

WeightReader Session::ChooseWeights(const RunOptions& options) const {
  if (options.weights.empty() && job_.model.weights) return job_.model.weights;
  if (!options.weights.empty() && options.weights != "random")
    return SafetensorsWeights(options.weights, job_.model);
  if (options.weights.empty())
    ranks_.Say(fmt::format("{} has no weights, so they start at random, from seed {}",
                           job_.model.path, seed_));
  return RandomWeights(job_.model, seed_);
}

// One rank searches, since where a time limit stops a search differs from rank to rank.
void Session::MakePlan(const RunOptions& options) {
  ranks_.Together([&] { cluster_ = ChooseCluster(options.planning, device_.cluster); });
  const std::string text = ranks_.OnFirst([&] {
    planned_ = PlanJob(job_, options.planning, cluster_);
    summary_ = Summarize(MakeRequest(job_, options.planning, cluster_), planned_);
    if (options.dump_folder.empty()) {
      ProvenPrograms(job_, planned_.plan, cluster_);
    } else {
      Dump(job_, planned_.plan, cluster_, options.dump_folder);
    }
    if (!planned_.fits)
      ranks_.Warn(fmt::format("the plan needs {} on one device, which is over its limit",
                              FormatByteSize(planned_.prediction.PeakBytes())));
    return PlanText(job_, planned_.plan);
  });
  ranks_.Together(
      [&] { plan_ = ReadPlanText(job_, text, "the first rank's plan", cluster_.devices); });
}

void Session::LoadWeights(const WeightReader& weights) {
  ranks_.Together([&] {
    LoadState([weights](const Tensor& parameter, int,
                        const Shard& shard) { return weights(parameter.name, shard); },
              /*with_moments=*/false);
  });
}

void Session::LoadWeights(const RunOptions& options) {
  WeightReader weights;
  ranks_.Together([&] { weights = ChooseWeights(options); });
  LoadWeights(weights);
}

void Session::LoadState(StateReader state, bool with_moments) {
  for (const ParameterBuffers& buffers : executor_->program().parameters) {
    const Tensor& tensor = job_.step.tensor(buffers.tensor);
    const DType wide = AccumulatorOf(tensor.dtype);
    std::optional<ShardValues> read;
    const auto write = [&](BufferId buffer, int slot, const Shard& shard, DType dtype) {
      if (NumElements(shard.LocalShape()) == 0) return;
      if (!read || read->shard != shard || slot > 0) {
        read.reset();
        read = {shard, state(tensor, slot, shard)};
      }
      executor_->Write(buffer, read->values.CastTo(dtype));
    };
    write(buffers.storage, 0, buffers.storage_shard, tensor.dtype);
    if (buffers.master != kNone && buffers.master != buffers.storage)
      write(buffers.master, 0, buffers.state_shard, wide);
    for (int m = 0; m < std::ssize(buffers.moments); ++m) {
      with_moments ? write(buffers.moments[m], 1 + m, buffers.state_shard, wide)
                   : executor_->Clear(buffers.moments[m]);
    }
  }
  loaded_ = std::move(state);
}

const ParameterBuffers* Session::BuffersOf(TensorId parameter) const {
  const std::vector<ParameterBuffers>& all = executor_->program().parameters;
  const auto own = std::ranges::lower_bound(all, parameter, {}, &ParameterBuffers::tensor);
  return own != all.end() && own->tensor == parameter ? &*own : nullptr;
}

void Session::ReadState(TensorId parameter, int slot, const Shard& shard,
                        const std::function<void(const Array&)>& take) const {
  constexpr int64_t kElementsAtOnce = 1 << 20;
  const Tensor& tensor = job_.step.tensor(parameter);
  const DType wide = AccumulatorOf(tensor.dtype);
  const ParameterBuffers* own = BuffersOf(parameter);
  // What no step changes and no rank holds in full precision is as it was read.
  if (own == nullptr || own->master == kNone)
    return take(loaded_(tensor, slot, shard).CastTo(wide));
  PARTITA_CHECK(shard == own->state_shard);
  const BufferId buffer = slot == 0 ? own->master : own->moments[slot - 1];
  const int64_t count = NumElements(shard.LocalShape());
  for (int64_t first = 0; first < count; first += kElementsAtOnce)
    take(executor_->Read(buffer, wide, {std::min(kElementsAtOnce, count - first)}, first));
}

Array Session::ReadLoad(const Executor::Load& load, const Batch& batch) const {
  const Tensor& tensor = job_.step.tensor(load.tensor);
  if (tensor.kind == TensorKind::kRandomKey) {
    return ExtractShard(
        Array::FromInts({3}, {static_cast<int64_t>(seed_), batch.step, load.first_row}),
        load.shard);
  }
  // A short batch is padded with its last row.
  std::vector<int64_t> rows, real;
  for (const int64_t row : load.shard.GlobalIndices(0)) {
    real.push_back(load.first_row + row < std::ssize(batch.rows));
    rows.push_back(real.back() ? batch.rows[load.first_row + row] : batch.rows.back());
  }
  const int64_t count = rows.size();
  if (tensor.name == kRealRowsName) return Array::FromInts({count}, real, DType::kBool);
  Shard of_rows = load.shard;
  of_rows.dims[0] = {{count, 0, count}};
  return ExtractShard(batch.data.Read(tensor.name, rows), of_rows);
}

// With `same_rows`, the feed holds this batch's data already.
void Session::FeedBatch(const Batch& batch, bool same_rows) {
  const std::vector<Executor::Load>& loads = executor_->loads();
  for (size_t i = 0; i < loads.size(); ++i) {
    if (!same_rows || job_.step.tensor(loads[i].tensor).kind == TensorKind::kRandomKey)
      executor_->feed().Put(i, ReadLoad(loads[i], batch));
  }
  executor_->feed().Send();
}

Executor::Totals Session::Run(const Batch& batch, const Executor::Settings& settings,
                              double seed_gradient, const std::optional<Batch>& next) {
  ranks_.Together([&] {
    if (!std::exchange(next_is_fed_, false)) FeedBatch(batch, /*same_rows=*/false);
  });
  const auto feed_next = [&] {
    if (!next) return;
    try {
      FeedBatch(*next, &next->data == &batch.data && std::ranges::equal(next->rows, batch.rows));
      next_is_fed_ = true;
    } catch (const InputError&) {
      next_is_fed_ = false;  // Its own step reads it again, and all ranks then report the error.
    }
  };
  stored_.clear();
  const bool whole_batches = job_.batch != job_.step.batch;
  return executor_->Run(
      settings, seed_gradient,
      [&](const StoreStep& store, int64_t first_row, Array values) {
        // Where each micro-batch is a batch of the graph's, only the first is kept.
        if (whole_batches && first_row > 0 && !job_.step.IsParameter(store.tensor)) return;
        stored_[{store.tensor, store.is_gradient}].push_back(
            {store.shard.AtRow(first_row), std::move(values)});
      },
      feed_next);
}

std::optional<Array> Session::TakeStored(TensorId tensor, bool is_gradient) {
  const TensorType type = job_.step.tensor(tensor).type();
  return GatherOnFirst(ranks_.everyone(), {AccumulatorOf(type.dtype), type.shape},
                       std::exchange(stored_[{tensor, is_gradient}], {}));
}

std::optional<Array> Session::Parameter(const std::string& name, const std::optional<Span>& rows) {
  const Tensor& tensor = job_.step.tensor(parameters_.at(name));
  Shard wanted = Shard::Whole(tensor.shape);
  if (rows) wanted.dims[0] = {*rows};
  const TensorType type{AccumulatorOf(tensor.dtype), wanted.LocalShape()};
  const ParameterBuffers* own = BuffersOf(parameters_.at(name));
  std::vector<ShardValues> mine;
  const auto add = [&](const Shard& shard, int64_t first_row) {
    const Shape shape = shard.LocalShape();
    const int64_t first = first_row == 0 ? 0 : first_row * (NumElements(shape) / shape[0]);
    mine.push_back({shard, executor_->Read(own->master, type.dtype, shape, first)});
  };
  if (own != nullptr && own->owner && own->master != kNone) {
    Shard shard = own->state_shard;
    if (!rows) add(shard, 0);
    for (const CommonRun& run :
         rows ? CommonRuns(shard.dims[0], {*rows}) : std::vector<CommonRun>()) {
      shard.dims[0] = {{rows->size, run.to, run.size}};
      add(shard, run.from);
    }
  }
  std::optional<Array> whole = GatherOnFirst(ranks_.everyone(), type, mine);
  if (ranks_.is_first() && !whole) whole = loaded_(tensor, 0, wanted).CastTo(type.dtype);
  return whole;
}

}  // namespace partita
