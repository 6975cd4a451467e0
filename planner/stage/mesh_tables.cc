#include "planner/stage/mesh_tables.h"

#include <algorithm>
#include <utility>

#include "cost_model/kernel_cost.h"
#include "ops_info/op_info.h"
#include "ops_info/step/update_kind.h"

namespace partita {
namespace {

// Replicated, or any factor that has a part for each rank.
std::vector<int> FreeUses(const std::vector<int64_t>& extents, int axis_size) {
  std::vector<int> uses = {Layout::kReplicated};
  for (int f = 0; f < std::ssize(extents); ++f) {
    if (extents[f] * 2 > axis_size) uses.push_back(f);
  }
  return uses;
}

}  // namespace

MeshTables::MeshTables(const PieceCatalog& catalog, Resharder& resharder,
                       std::shared_ptr<const Restrictions> restrictions, Setting setting)
    : catalog_(catalog),
      resharder_(resharder),
      restrictions_(restrictions ? std::move(restrictions)
                                 : std::make_shared<Restrictions>(DefaultRestrictions(
                                       catalog.step(), resharder.links().mesh))),
      setting_(setting),
      updates_(catalog.step(), resharder, setting.fuse),
      shardings_{restrictions_->sharding.value_or(Sharding())} {
  for (int level = 1; level <= 3 && !restrictions_->sharding && mesh().axes() > 0; ++level) {
    shardings_.push_back({level, mesh().all_axes()});
    for (int axis = 0; axis < mesh().axes() && mesh().axes() > 1; ++axis)
      shardings_.push_back({level, Only(axis)});
  }
}

std::vector<Layout> MeshTables::ListStrategies(const OperatorClass& own) const {
  const OperatorKind& kind = *catalog_.step().kinds[own.kind];
  std::vector<int64_t> extents = kind.factors().extents;
  for (size_t f = 0; f < extents.size(); ++f) {
    if (kind.roles[f] == Role::kBatch) extents[f] = std::min(extents[f], resharder_.site().rows);
  }
  std::vector<std::vector<int>> uses;
  for (int axis = 0; axis < mesh().axes(); ++axis) {
    const auto allowed = restrictions_->operator_uses && !own.pinned
                             ? restrictions_->operator_uses(own.kind, axis)
                             : std::nullopt;
    uses.push_back(allowed ? *allowed : FreeUses(extents, own.pinned ? 0 : mesh().shape()[axis]));
  }
  std::vector<Layout> strategies = CombineUses(uses);
  if (own.pinned) {
    // Only the inputs' factors may be cut: the pin says nothing of others.
    const MeshStrategy pinned = ResolveCuts(kind, *own.pinned, std::nullopt);
    std::erase_if(strategies, [&](Layout strategy) {
      for (int f = 0; f < std::ssize(extents); ++f) {
        if (CutsOf(strategy, f, mesh()) != CutsOf(pinned.strategy, f, pinned.device_matrix))
          return true;
      }
      return false;
    });
  }
  return strategies;
}

std::vector<Layout> MeshTables::ListSharedLayouts(const TensorClass& tensor) const {
  std::vector<int64_t> extents;
  for (const Span& span : ShardOf(tensor.type, {}, resharder_.site()).Spans())
    extents.push_back(span.size);
  std::vector<std::vector<int>> uses;
  for (int axis = 0; axis < mesh().axes(); ++axis) {
    const auto allowed =
        restrictions_->tensor_uses ? restrictions_->tensor_uses(tensor, axis) : std::nullopt;
    uses.push_back(allowed ? *allowed : FreeUses(extents, mesh().shape()[axis]));
    if (!allowed && tensor.has_gradient) uses.back().push_back(Layout::kPartial);
  }
  return CombineUses(uses);
}

const std::vector<Layout>& MeshTables::LayoutsOf(Variable variable) {
  const auto known = layouts_.find(variable);
  if (known != layouts_.end()) return known->second;
  return layouts_[variable] = variable.kind == Variable::Kind::kStrategy
                                  ? ListStrategies(catalog_.operator_class(variable.of))
                                  : ListSharedLayouts(catalog_.tensor_class(variable.of));
}

const OperatorKind& MeshTables::KindOf(Variable variable) const {
  return *catalog_.step().kinds[catalog_.operator_class(variable.of).kind];
}

const std::vector<OperatorCost>& MeshTables::CostsOf(Variable variable) {
  const auto [entry, is_new] = operator_costs_.try_emplace(variable);
  if (!is_new) return entry->second;
  for (const Layout strategy : LayoutsOf(variable))
    entry->second.push_back(CostOf(KindOf(variable), strategy, resharder_));
  return entry->second;
}

const CostTable& MeshTables::TableOf(const TableKey& key) {
  const auto known = tables_.find(key);
  if (known != tables_.end()) return known->second;
  return tables_[key] =
             key.kind == TableKey::Kind::kEdge ? EdgeTable(key) : CostTable::Of(MakeTable(key));
}

std::vector<Cost> MeshTables::MakeTable(const TableKey& key) {
  std::vector<Cost> table;
  if (key.kind == TableKey::Kind::kOperator) {
    for (const OperatorCost& cost : CostsOf(key.from.variable)) {
      table.push_back(
          {.seconds = cost.forward_seconds + cost.backward_seconds + cost.inner_traffic_seconds,
           .redo_seconds = cost.forward_seconds});
    }
    return table;
  }
  const TensorClass& tensor = catalog_.tensor_class(key.tensor_class);
  const EdgeEnd end = EndOf(key.from, /*is_source=*/true, tensor);
  for (size_t i = 0; i < end.values.size(); ++i) {
    const double bytes = LocalBytes(tensor.type, end.values[i], resharder_.site());
    const Layout shared = end.gradients.empty() ? end.values[i] : end.gradients[i];
    switch (key.kind) {
      case TableKey::Kind::kGradientSum:
        table.push_back(
            {.seconds = (key.count - 1) * MemorySeconds(resharder_.links().device, 3 * bytes)});
        break;
      case TableKey::Kind::kEntry:
        table.push_back({.seconds = resharder_.Seconds(tensor.type, shared, end.values[i])});
        break;
      case TableKey::Kind::kParameter:
        for (const Sharding sharding : shardings_) {
          table.push_back(ParameterCost(
              tensor, ShardParameter(tensor.type, shared, sharding, resharder_.site()), key.count));
        }
        break;
      default: table.push_back({.saved_bytes = bytes});
    }
  }
  return table;
}

MeshTables::EdgeEnd MeshTables::EndOf(const TableKey::End& end, bool is_source,
                                      const TensorClass& tensor) {
  EdgeEnd result;
  if (end.variable.kind == Variable::Kind::kShared) {
    for (const Layout layout : LayoutsOf(end.variable)) {
      result.values.push_back(layout.WithoutPartial());
      if (tensor.has_gradient) result.gradients.push_back(layout);
    }
    return result;
  }
  const OperatorKind& kind = KindOf(end.variable);
  result.saves = is_source ? kind.SavesOutput(end.operand) : kind.SavesInput(end.operand);
  for (const OperatorCost& cost : CostsOf(end.variable)) {
    result.values.push_back((is_source ? cost.outputs : cost.inputs)[end.operand]);
    if (is_source && tensor.has_gradient)
      result.gradients.push_back(result.values.back().WithoutPartial());
    if (!is_source && cost.input_gradients[end.operand])
      result.gradients.push_back(*cost.input_gradients[end.operand]);
  }
  return result;
}

CostTable MeshTables::EdgeTable(const TableKey& key) {
  const TensorClass& tensor = catalog_.tensor_class(key.tensor_class);
  const EdgeEnd from = EndOf(key.from, /*is_source=*/true, tensor);
  const EdgeEnd to = EndOf(key.to, /*is_source=*/false, tensor);
  CostTable table{from.values.size() * to.values.size()};
  table.seconds = table.redo_seconds = resharder_.Seconds(tensor.type, from.values, to.values);
  const std::vector<double> backward =
      resharder_.Seconds(tensor.type, to.gradients, from.gradients);
  for (size_t i = 0; i < from.values.size() && !backward.empty(); ++i) {
    for (size_t j = 0; j < to.values.size(); ++j)
      table.seconds[i * to.values.size() + j] += backward[j * from.values.size() + i];
  }
  if (!from.saves && !to.saves) return table;

  const auto saved_bytes = [&](const EdgeEnd& end) {
    std::vector<double> bytes;
    for (const Layout layout : end.values)
      bytes.push_back(end.saves ? LocalBytes(tensor.type, layout, resharder_.site()) : 0);
    return bytes;
  };
  const std::vector<double> saved_from = saved_bytes(from);
  const std::vector<double> saved_to = saved_bytes(to);
  // Where both ends hold one copy it counts once, and a shared copy has a table of its own.
  const bool direct = key.from.variable.kind == key.to.variable.kind;
  table.saved_bytes.reserve(table.entries);
  for (size_t i = 0; i < from.values.size(); ++i) {
    for (size_t j = 0; j < to.values.size(); ++j) {
      const double one_copy = direct ? std::max(saved_from[i], saved_to[j]) : 0;
      table.saved_bytes.push_back(from.values[i] == to.values[j] ? one_copy
                                                                 : saved_from[i] + saved_to[j]);
    }
  }
  return table;
}

double MeshTables::BucketedSeconds(const FactoredType& type, Layout from, Layout to) {
  if (from == to) return 0;
  const double seconds = resharder_.Seconds(type, from, to);
  const double latency = resharder_.LatencySeconds(resharder_.Path(type, from, to));
  if (seconds >= kSmallLatencies * latency) return seconds;
  const double packing = 2 * MemorySeconds(resharder_.links().device, 0);
  return std::min(seconds, packing + (seconds - latency) * (1 + 1 / kBucketLatencies));
}

double MeshTables::Exposed(double seconds, double cover) const {
  const Cluster& cluster = resharder_.cluster();
  const double hidden = cluster.overlaps ? std::min(seconds, cover) : 0;
  return seconds - hidden * (1 - HidingCost(cluster));
}

Cost MeshTables::ParameterCost(const TensorClass& tensor, const ParameterLayouts& layouts,
                               int gathers) {
  const FactoredType& type = tensor.type;
  const FactoredType wide = type.As(AccumulatorOf(type.dtype));
  const Site site = resharder_.site();
  const Device& device = resharder_.links().device;
  const double cover = setting_.cover_seconds * LocalBytes(type.As(DType::kBool), {}, site);
  const double stored = LocalBytes(type, layouts.storage, site);
  double traffic =
      gathers * resharder_.Seconds(type, layouts.storage, layouts.use.WithoutPartial());
  if (!tensor.has_gradient) return {.seconds = Exposed(traffic, cover), .bytes = stored};

  // Gradients that are summed over ranks for each micro-batch are widened first.
  const bool sums = (layouts.use.PartialAxes() & ~layouts.gradient.PartialAxes()) != 0;
  const FactoredType& deposited = sums ? wide : type;
  traffic += BucketedSeconds(deposited, layouts.use, layouts.gradient);
  const double part = LocalBytes(deposited, layouts.gradient, site);
  const double sum = LocalBytes(wide, layouts.gradient, site);
  const double state = LocalBytes(wide, layouts.state, site);
  const bool has_master = type != wide || layouts.state != layouts.storage;
  const int moments = catalog_.step().update_kinds[tensor.update]->moments();
  Cost cost{.seconds = Exposed(traffic, cover),
            .bytes = stored + sum + (moments + (has_master ? 1 : 0)) * state};
  if (deposited != type) {
    cost.seconds += MemorySeconds(
        device, LocalBytes(type, layouts.use, site) + LocalBytes(wide, layouts.use, site));
  }
  if (setting_.accumulates) {
    cost.seconds += MemorySeconds(device, part + 2 * sum, "AddInto");
    cost.once_seconds += MemorySeconds(device, sum, kFillOp);
  } else if (deposited != wide) {
    cost.seconds += MemorySeconds(device, part + sum);
  }
  // Only the last backward pass, two thirds of a micro-batch, hides the reduction, and only the
  // first forward pass the gathering of the new weights.
  cost.once_seconds +=
      Exposed(BucketedSeconds(wide, layouts.gradient, layouts.state), cover * 2 / 3) +
      updates_.Seconds(tensor.update, layouts, type.dtype) +
      Exposed(BucketedSeconds(type, layouts.state, layouts.storage),
              layouts.IsGatheredForUse() ? 0 : cover / 3);
  return cost;
}

}  // namespace partita
