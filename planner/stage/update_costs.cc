#include "planner/stage/update_costs.h"

#include <algorithm>
#include <set>

#include "cost_model/kernel_cost.h"
#include "ops_info/fused/parts.h"
#include "ops_info/op_names.h"
#include "ops_info/step/update_kind.h"

namespace partita {
namespace {

// A round lasts as long as its dearest update. A stage has about the same share of the parameters
// as of the ranks, so its rounds are as full as those of the whole model on all ranks.
double Sharers(const StepGraph& step, int stage_ranks, int all_ranks) {
  double work = 0, rounds = 0;
  for (size_t i = 0; i < step.updated_whole.size(); ++i) {
    const double flops = step.UpdateOf(step.updated_whole[i]).whole_flops;
    work += flops;
    if (i % all_ranks == 0) rounds += flops;
  }
  return rounds == 0 ? 1 : std::max(work / rounds * stage_ranks / all_ranks, 1.0);
}

int64_t CountOf(const TensorType& type) { return NumElements(type.shape); }

// The nodes of a part that do work, in runs that each become a kernel. Fusion joins all that lie
// between two products, up to a reduction.
std::vector<std::vector<NodeId>> RunsOf(const UpdateKind& kind, UpdatePart part, bool fuse) {
  std::vector<std::vector<NodeId>> runs;
  bool is_open = false;
  for (NodeId n = 0; n < std::ssize(kind.parts); ++n) {
    const OpInfo& info = InfoOf(kind.graph.nodes[n].op);
    if (kind.parts[n] != part || info.IsView()) continue;
    const OpTypes types = TypesOf(kind.graph, kind.graph.nodes[n]);
    const bool joins = fuse && !info.WorkOf(types).products;
    if (!joins || !is_open) runs.emplace_back();
    runs.back().push_back(n);
    is_open = joins && CountOf(types.outputs[0]) >= CountOf(types.inputs[0]);
  }
  return runs;
}

// A run reads what others made, and stores only what others read.
Work WorkOfRun(const UpdateKind& kind, const std::vector<NodeId>& run) {
  const Graph& graph = kind.graph;
  const auto is_own = [&](NodeId n) { return std::ranges::binary_search(run, n); };
  const auto is_made_here = [&](TensorId t) {
    return is_own(graph.tensors[kind.root[t]].producer);
  };
  Work work;
  std::set<TensorId> moved;
  for (NodeId n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    if (InfoOf(node.op).IsView()) continue;
    if (is_own(n)) work.flops += InfoOf(node.op).WorkOf(TypesOf(graph, node)).flops;
    for (const TensorId t : node.inputs) {
      if (is_own(n) != is_made_here(t)) moved.insert(kind.root[t]);
    }
  }
  for (const StateUpdate& update : graph.updates) {
    if (is_made_here(update.value)) moved.insert(kind.root[update.value]);
  }
  for (const TensorId t : moved)
    work.bytes += CountOf(graph.tensors[t].type()) * SizeOf(graph.tensors[t].dtype);
  return work;
}

}  // namespace

UpdateCosts::UpdateCosts(const StepGraph& step, Resharder& resharder, bool fuse)
    : step_(step),
      resharder_(resharder),
      fuse_(fuse),
      sharers_(Sharers(step, resharder.links().mesh.size(), resharder.cluster().devices)) {}

const UpdateCosts::Kernels& UpdateCosts::KernelsOf(int update) {
  const auto [entry, is_new] = kernels_.try_emplace(update);
  if (!is_new) return entry->second;
  const UpdateKind& kind = *step_.update_kinds[update];
  for (const UpdatePart part : {UpdatePart::kBefore, UpdatePart::kWhole, UpdatePart::kAfter}) {
    for (const std::vector<NodeId>& run : RunsOf(kind, part, fuse_)) {
      const Node& first = kind.graph.nodes[run[0]];
      const OpTypes types = TypesOf(kind.graph, first);
      const DType dtype = types.inputs[0].dtype;
      const Kernel kernel = run.size() == 1
                                ? Kernel{first.op, dtype, InfoOf(first.op).WorkOf(types)}
                                : Kernel{ops::kFused, dtype, WorkOfRun(kind, run)};
      (part == UpdatePart::kWhole ? entry->second.whole : entry->second.on_shards)
          .push_back(kernel);
    }
  }
  return entry->second;
}

// As program/lower/owner_exchange.h moves it. A round's tensors share each collective.
double UpdateCosts::TravelSeconds(const FactoredType& type, Layout state, bool returns) const {
  const MeshLinks& links = resharder_.links();
  const double whole = LocalBytes(type, {}, resharder_.site());
  const double shard = LocalBytes(type, state, resharder_.site());
  const AxisSet split = state.SplitAxes();
  const AxisSet replicated = returns ? state.ReplicatedAxes(links.mesh) : 0;
  const auto traffic = [&](TrafficKind kind, AxisSet axes, double bytes) {
    return TrafficSeconds(resharder_.cluster(), kind, links.spreads[axes], bytes);
  };
  double seconds = (split | replicated) == 0 ? 0 : MemorySeconds(links.device, 2 * shard);
  if (split != 0) seconds += traffic(TrafficKind::kAllToAll, split, whole) / sharers_;
  if (replicated != 0)
    seconds += traffic(TrafficKind::kAllGather, replicated, sharers_ * shard) / sharers_;
  return seconds;
}

// With the traffic to the ranks that do it, and back.
double UpdateCosts::WholePartSeconds(int update, Layout state) {
  const UpdateKind& kind = *step_.update_kinds[update];
  if (!kind.HasWholePart()) return 0;
  const FactoredType& weight = kind.types[kind.updated[0]];
  const Site site = resharder_.site();
  const Layout stack = kind.StackLayout(state, site.mesh);
  const double share =
      static_cast<double>(LocalBytes(weight, stack, site)) / LocalBytes(weight, {}, site);
  double seconds = 0;
  for (auto [op, dtype, work] : KernelsOf(update).whole) {
    work.flops *= share;
    work.bytes *= share;
    if (work.products) work.products->count *= share;
    seconds += WorkSeconds(resharder_.links().device, op, dtype, work);
  }
  if (!kind.IsStack()) seconds /= sharers_;
  for (const TensorId t : kind.gathered) {
    const FactoredType type = kind.TypeLikeWeight(t);
    seconds += kind.IsStack() ? resharder_.Seconds(type, state, stack)
                              : TravelSeconds(type, state, /*returns=*/false);
  }
  for (const TensorId t : kind.scattered) {
    const FactoredType type = kind.TypeLikeWeight(t);
    seconds += kind.IsStack() ? resharder_.Seconds(type, stack, state)
                              : TravelSeconds(type, state, /*returns=*/true);
  }
  return seconds;
}

double UpdateCosts::Seconds(int update, const ParameterLayouts& layouts, DType stored) {
  const UpdateKind& kind = *step_.update_kinds[update];
  const Device& device = resharder_.links().device;
  const FactoredType& weight = kind.types[kind.updated[0]];
  const Layout state = layouts.state;
  const double bytes = LocalBytes(weight, state, resharder_.site());
  const double share = bytes / LocalBytes(weight, {}, resharder_.site());
  const double copy_bytes =
      stored == weight.dtype ? 0 : bytes / SizeOf(weight.dtype) * SizeOf(stored);

  // Fusion gives many parameters one kernel for their norm, and one for a rule with its cast.
  const bool batches = fuse_ && weight.dtype == DType::kFloat32;
  const bool is_batched = batches && kind.runs_kernel;
  const double saved_launch = device.kernel_seconds * (1 - 1.0 / kMostFusedTensors);
  const bool is_gathered_late =
      resharder_.cluster().overlaps && state != layouts.storage && !layouts.IsGatheredForUse();
  const bool takes_cast = is_batched && !is_gathered_late;
  double seconds = batches ? MemorySeconds(device, bytes, ops::kFusedSquares) - saved_launch
                           : MemorySeconds(device, bytes, ops::kAddSquares);
  if (copy_bytes > 0 && !takes_cast) seconds += MemorySeconds(device, bytes + copy_bytes);

  const Kernels& kernels = KernelsOf(update);
  for (const auto& [op, dtype, work] : kernels.on_shards) {
    const Work own{share * work.flops, share * work.bytes + (takes_cast ? copy_bytes : 0)};
    seconds += is_batched ? WorkSeconds(device, ops::kFusedUpdate, dtype, own) - saved_launch
                          : WorkSeconds(device, op, dtype, own);
  }
  return seconds + WholePartSeconds(update, state);
}

}  // namespace partita
