#include "planner/stage/search_space.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "cost_model/kernel_cost.h"
#include "ops_info/op_info.h"
#include "ops_info/step/blocks.h"

namespace partita {
namespace {

constexpr size_t kMostOperatorsOfSmallGraph = 32;

ModeList ModesFor(const PlanRequest& request) {
  if (!request.step.training) return {BlockMode::kNone};
  switch (request.options.recompute) {
    case RecomputePolicy::kNone: return {BlockMode::kNone};
    case RecomputePolicy::kAttention: return {BlockMode::kQuadratic};
    case RecomputePolicy::kBlocks: return {BlockMode::kWhole};
    case RecomputePolicy::kAuto: break;
  }
  return {BlockMode::kNone, BlockMode::kQuadratic, BlockMode::kNeeded};
}

}  // namespace

SearchSpace::SearchSpace(const PlanRequest& request)
    : request_(request),
      deadline_(std::chrono::steady_clock::now() +
                std::chrono::duration_cast<std::chrono::nanoseconds>(
                    std::chrono::duration<double>(request.options.time_limit_seconds))),
      pieces_(request.step, request.pins.cuts),
      stages_(pieces_),
      modes_(ModesFor(request)),
      can_cut_(request.step.operators.size() + 1, true),
      passing_for_row_(can_cut_.size()),
      passing_fixed_(can_cut_.size()) {
  const StepGraph& step = request.step;
  for (const auto& [parameter, value] : step.graph.updates) {
    const std::vector<TensorUse::Operand>& readers = step.uses[parameter].readers;
    const OperatorId producer = step.uses[step.root[value]].producer.op;
    for (OperatorId place = readers.front().op + 1; place <= std::max(producer, readers.back().op);
         ++place) {
      can_cut_[place] = false;
    }
  }
  for (TensorId t = 0; t < std::ssize(step.uses); ++t) {
    const TensorUse& use = step.uses[t];
    const double elements = NumElements(step.tensor(t).shape);
    if (step.IsParameter(t)) parameter_elements_ += elements;
    if (use.producer.op == kNone || use.readers.empty()) continue;
    const bool has_rows = step.types[t].Has(Role::kBatch);
    const double bytes = elements * SizeOf(step.types[t].dtype) * (use.has_gradient ? 2 : 1) /
                         (has_rows ? step.batch : 1);
    std::vector<double>& passing = has_rows ? passing_for_row_ : passing_fixed_;
    passing[use.producer.op + 1] += bytes;
    passing[use.readers.back().op + 1] -= bytes;
  }
  for (std::vector<double>* passing : {&passing_for_row_, &passing_fixed_}) {
    std::partial_sum(passing->begin(), passing->end(), passing->begin());
  }
}

bool SearchSpace::IsSmall() const { return step().operators.size() <= kMostOperatorsOfSmallGraph; }

std::vector<OperatorId> SearchSpace::CutPoints(int chunks) const {
  const auto legal = [&](std::vector<OperatorId> places) {
    std::erase_if(places, [&](OperatorId place) { return !can_cut_[place]; });
    return places;
  };
  std::vector<OperatorId> between_blocks = legal(BlockBounds(step()));
  // Pins that part a block need a cut inside it.
  const auto& placed = request_.pins.ranks;
  for (auto before = placed.begin(); before != placed.end(); ++before) {
    const auto after = std::next(before);
    if (after == placed.end() || after->second == before->second) continue;
    const auto next = std::ranges::upper_bound(between_blocks, before->first);
    if (*next > after->first && can_cut_[after->first]) between_blocks.insert(next, after->first);
  }
  return IsSmall() || std::ssize(between_blocks) <= chunks ? legal(RankRange(can_cut_.size()))
                                                           : between_blocks;
}

double SearchSpace::PassingBytes(OperatorId place, int64_t rows) const {
  return std::max(passing_for_row_[place] * rows + passing_fixed_[place], 0.0);
}

const SearchSpace::Prefix& SearchSpace::PrefixFor(const Device& device, int64_t rows) {
  const auto [entry, is_new] = prefixes_.try_emplace({device, rows}, Prefix{{0}, {0}});
  if (!is_new) return entry->second;
  const Mesh alone;
  std::vector<std::pair<double, double>> of_kind;
  for (const auto& kind : step().kinds) {
    auto& [work, launch] = of_kind.emplace_back();
    for (NodeId n = 0; n < std::ssize(kind->graph.nodes); ++n) {
      const std::string& op = kind->graph.nodes[n].op;
      if (InfoOf(op).IsView()) continue;
      work += LeastWorkSeconds(device, op, LocalTypes(*kind, n, {}, {alone, 0, rows}));
      launch += device.kernel_seconds;
    }
  }
  Prefix& prefix = entry->second;
  for (const Operator& op : step().operators) {
    prefix.work_seconds.push_back(prefix.work_seconds.back() + of_kind[op.kind].first);
    prefix.launch_seconds.push_back(prefix.launch_seconds.back() + of_kind[op.kind].second);
  }
  return prefix;
}

double SearchSpace::LeastSeconds(OperatorRange range, const Device& device, int ranks,
                                 int64_t rows) {
  const auto& [work, launch] = PrefixFor(device, rows);
  return (work[range.last] - work[range.first]) / ranks + launch[range.last] - launch[range.first];
}

std::vector<MeshOption> SearchSpace::FreeMeshes(int ranks) const {
  std::set<Mesh> meshes;
  for (int axes = 0; axes <= 2; ++axes) {
    for (Mesh& mesh : MeshesOf(ranks, axes)) meshes.insert(std::move(mesh));
  }
  for (const auto& [op, cuts] : request_.pins.cuts) {
    const MeshStrategy pinned = ResolveCuts(step().KindOf(op), cuts, std::nullopt);
    if (ranks % pinned.device_matrix.size() == 0)
      meshes.insert(ResolveCuts(step().KindOf(op), cuts, ranks).device_matrix);
  }
  std::vector<MeshOption> options;
  for (const Mesh& mesh : meshes) options.push_back({mesh});
  // Fewer axes come first, and so win ties.
  std::ranges::stable_sort(options, {},
                           [](const MeshOption& option) { return option.mesh.axes(); });
  return options;
}

int64_t SearchSpace::Work() const {
  int64_t entries = 0;
  for (const auto& [key, tables] : tables_) entries += tables->work;
  return entries;
}

MeshTables& SearchSpace::TablesFor(const std::vector<int>& ranks, const MeshOption& option,
                                   int microbatches) {
  const int64_t rows = RowsOf(request_.batch, microbatches);
  MeshLinks links = MeshLinks::Of(request_.cluster, {ranks, option.mesh});
  std::unique_ptr<Resharder>& resharder = resharders_[{links, rows}];
  if (!resharder) resharder = std::make_unique<Resharder>(request_.cluster, std::move(links), rows);
  std::unique_ptr<MeshTables>& tables =
      tables_[{resharder.get(), option.restrictions, microbatches > 1}];
  if (!tables) {
    const double work =
        PrefixFor(resharder->links().device, rows).work_seconds.back() / ranks.size();
    tables = std::make_unique<MeshTables>(
        pieces_, *resharder, option.restrictions,
        MeshTables::Setting{request_.lowering.fuse, microbatches > 1,
                            work / std::max(parameter_elements_, 1.0)});
  }
  return *tables;
}

}  // namespace partita
