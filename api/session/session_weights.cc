// The part of Session that sets and reads weights and the optimizer's state.

#include <algorithm>
#include <ranges>
#include <utility>

#include "api/session.h"
#include "api/session/base_weights.h"
#include "frontend/lora/adapters.h"
#include "io/slabs.h"
#include "runtime/shard_overlap.h"

namespace partita {
namespace {

std::string SourceOf(const RunOptions& options, const Model& model) {
  return options.weights.empty() && !model.weights ? kRandomSource : options.weights;
}

// What Session::Parameter is asked for, along the tensor's first axes.
std::vector<Span> LeadingSpans(const Tensor& tensor, const std::optional<Span>& rows,
                               const std::vector<int64_t>& outer) {
  const Shape& shape = tensor.shape;
  std::vector<Span> box;
  for (const int64_t index : outer)
    box.push_back({box.size() < shape.size() ? shape[box.size()] : 0, index, 1});
  if (rows) box.push_back(*rows);
  for (size_t d = 0; d < box.size(); ++d) {
    const Span& span = box[d];
    if (d < shape.size() && span.extent == shape[d] && span.begin >= 0 && span.size > 0 &&
        span.begin <= span.extent - span.size)
      continue;
    throw SharedError(
        2, fmt::format("the parameter '{}', of shape {}, has no {} rows from row {} of {}",
                       tensor.name, ToString(shape), span.size, span.begin, span.extent));
  }
  return box;
}

struct Piece {
  Shard shard;        // Within the box.
  int64_t first = 0;  // Among the elements that the rank holds.
};

// The runs of a rank's elements that lie in a box, all of whose spans but the last are one index.
std::vector<Piece> PiecesWithin(const Shard& held, const std::vector<Span>& box) {
  const Shape strides = RowMajorStrides(held.LocalShape());
  std::vector<Piece> pieces = {{held}};
  for (size_t d = 0; d < box.size(); ++d) {
    std::vector<Piece> narrower;
    for (const Piece& piece : pieces) {
      for (const CommonRun& run : CommonRuns(held.dims[d], {box[d]})) {
        Piece& part = narrower.emplace_back(piece);
        part.shard.dims[d] = {{box[d].size, run.to, run.size}};
        part.first += run.from * strides[d];
      }
    }
    pieces = std::move(narrower);
  }
  return pieces;
}

}  // namespace

WeightReader Session::ChooseWeights(const RunOptions& options) const {
  const Model& model = job_.model;
  const std::string source = SourceOf(options, model);
  if (source != options.weights)
    ranks_.Say(
        fmt::format("{} has no weights, so they start at random, from seed {}", model.path, seed_));
  return WithAdapterWeights(model, BaseWeightsOf(model, source, seed_), seed_);
}

void Session::LoadChosenWeights(const WeightReader& weights, const RunOptions& options) {
  LoadWeights(weights);
  base_ = {SourceOf(options, job_.model), seed_};
  const Graph& graph = BaseOf(job_.model).graph;
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kParameter)) {
    const std::string& name = graph.tensors[t].name;
    if (!job_.step.uses[ParameterNamed(name)].has_gradient) base_.checksums.try_emplace(name);
  }
  for (const StateUpdate& update : graph.updates)
    base_.checksums.erase(graph.tensors[update.parameter].name);
}

// The ranks take the tensors in turn.
void Session::ChecksumBase() {
  std::vector<std::string> names;
  for (const auto& [name, checksum] : base_.checksums) {
    if (!checksum) names.push_back(name);
  }
  if (names.empty()) return;
  const Ranks::Activity activity = ranks_.Doing("Taking checksums of the frozen weights");
  std::vector<int64_t> checksums(names.size());
  ranks_.Together([&] {
    for (size_t i = ranks_.world().rank(); i < names.size(); i += ranks_.world().size()) {
      const Tensor& tensor = job_.step.tensor(ParameterNamed(names[i]));
      for (const Shard& slab : SlabsOf(tensor.shape))
        checksums[i] = ExtendChecksum(checksums[i], loaded_(tensor, 0, slab));
    }
  });
  ranks_.everyone()
      .AllReduce(checksums.data(), checksums.size(), DType::kInt64, Reduction::kSum)
      ->Wait();
  for (size_t i = 0; i < names.size(); ++i) base_.checksums[names[i]] = checksums[i];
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
  LoadChosenWeights(weights, options);
}

void Session::WriteState(const ParameterBuffers& buffers, const StateReader& state, int slots) {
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
  for (int slot = 1; slot < slots; ++slot)
    write(buffers.moments[slot - 1], slot, buffers.state_shard, wide);
}

void Session::LoadState(StateReader state, bool with_moments) {
  const Ranks::Activity activity = ranks_.Doing("Loading weights");
  for (const ParameterBuffers& buffers : executor_->program().parameters) {
    WriteState(buffers, state, 1 + (with_moments ? buffers.moments.size() : 0));
    if (with_moments) continue;
    for (const BufferId moment : buffers.moments) executor_->Clear(moment);
  }
  loaded_ = std::move(state);
  replaced_.clear();
  base_ = {};
}

void Session::SetParameter(const std::string& name, const Array& values) {
  const ParameterBuffers* own = nullptr;
  ranks_.Together([&] {
    const Tensor& tensor = job_.step.tensor(ParameterNamed(name));
    if (values.shape() != tensor.shape || !IsFloat(values.dtype())) {
      throw InputError("the parameter '{}' takes floats of shape {}, not {}", name,
                       ToString(tensor.shape),
                       ToString(TensorType{values.dtype(), values.shape()}));
    }
    own = BuffersOf(ParameterNamed(name));
  });
  base_.checksums.erase(name);
  if (own != nullptr)
    WriteState(
        *own, [&](const Tensor&, int, const Shard& shard) { return ExtractShard(values, shard); },
        1);
  if (ranks_.Largest(own != nullptr && own->master != kNone) == 0)
    replaced_[name] = ExtractShard(values, Shard::Whole(values.shape()));
}

void Session::AddToParameter(const std::string& name, const Array& values) {
  const TensorId t = ParameterNamed(name);
  const Tensor& tensor = job_.step.tensor(t);
  PARTITA_CHECK(values.shape() == tensor.shape && !IsHalf(tensor.dtype) &&
                !job_.step.uses[t].has_gradient);
  base_.checksums.erase(name);
  const ParameterBuffers* own = BuffersOf(t);
  if (own == nullptr) return;
  const Shape shape = own->storage_shard.LocalShape();
  std::vector<double> sums = executor_->Read(own->storage, tensor.dtype, shape).ToDoubles();
  std::ranges::transform(sums, ExtractShard(values, own->storage_shard).ToDoubles(), sums.begin(),
                         std::plus());
  executor_->Write(own->storage, Array::FromDoubles(shape, sums, tensor.dtype));
}

void Session::FollowWeightsOf(Session& trained) {
  trained.executor_->RefreshWeights();
  for (const std::string& name : unshared_) {
    const Tensor& tensor = job_.step.tensor(ParameterNamed(name));
    const std::optional<Array> on_first = trained.Parameter(name);
    // The others add zeros.
    const Array whole = on_first ? *on_first : Array(AccumulatorOf(tensor.dtype), tensor.shape);
    ranks_.everyone().AllReduce(whole.data(), whole.size(), whole.dtype(), Reduction::kSum)->Wait();
    const ParameterBuffers* own = BuffersOf(ParameterNamed(name));
    if (own != nullptr)
      executor_->Write(own->storage, ExtractShard(whole, own->storage_shard).CastTo(tensor.dtype));
  }
}

std::vector<std::string> Session::ParameterNames() const {
  const auto names = parameters_ | std::views::keys;
  return {names.begin(), names.end()};
}

TensorId Session::ParameterNamed(const std::string& name) const {
  const auto found = parameters_.find(name);
  if (found == parameters_.end())
    throw SharedError(2, fmt::format("{} has no parameter '{}'", job_.model.path, name));
  return found->second;
}

// What no step changes and no rank holds in full precision is as it was given.
Array Session::Given(const Tensor& parameter, int slot, const Shard& shard) const {
  const auto replaced = replaced_.find(parameter.name);
  const Array values = replaced != replaced_.end() ? ExtractShard(replaced->second, shard)
                                                   : loaded_(parameter, slot, shard);
  return values.CastTo(AccumulatorOf(parameter.dtype));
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
  if (own == nullptr || own->master == kNone) return take(Given(tensor, slot, shard));
  PARTITA_CHECK(shard == own->state_shard);
  const BufferId buffer = slot == 0 ? own->master : own->moments[slot - 1];
  const int64_t count = NumElements(shard.LocalShape());
  for (int64_t first = 0; first < count; first += kElementsAtOnce)
    take(executor_->Read(buffer, wide, {std::min(kElementsAtOnce, count - first)}, first));
}

std::optional<Array> Session::Parameter(const std::string& name, const std::optional<Span>& rows,
                                        const std::vector<int64_t>& outer) {
  const Tensor& tensor = job_.step.tensor(ParameterNamed(name));
  const std::vector<Span> box = LeadingSpans(tensor, rows, outer);
  Shard wanted = Shard::Whole(tensor.shape);
  for (size_t d = 0; d < box.size(); ++d) wanted.dims[d] = {box[d]};
  const TensorType type{AccumulatorOf(tensor.dtype), wanted.LocalShape()};
  const ParameterBuffers* own = BuffersOf(ParameterNamed(name));
  std::vector<ShardValues> mine;
  if (own != nullptr && own->owner && own->master != kNone) {
    for (const auto& [shard, first] : PiecesWithin(own->state_shard, box))
      mine.push_back({shard, executor_->Read(own->master, type.dtype, shard.LocalShape(), first)});
  }
  std::optional<Array> whole = GatherOnFirst(ranks_.everyone(), type, mine);
  if (ranks_.is_first() && !whole) whole = Given(tensor, 0, wanted);
  return whole;
}

}  // namespace partita
