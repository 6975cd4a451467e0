#include "planner/search/auto_search.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cost_model/host_link.h"
#include "planner/search/cut_search.h"
#include "planner/search/pinned_outlines.h"
#include "planner/search/refinement.h"
#include "planner/search/routed_outlines.h"
#include "planner/search/stage_sizes.h"

namespace partita {
namespace {

// The tables only estimate, so candidates this near to the best also go to the simulator.
constexpr double kMargin = 1.01;
constexpr double kClearGain = 0.997;
// How far past its bound an outline is first searched. Recomputing all costs a third more.
constexpr double kFirstStride = 1.5;
// A stage that the tables fill this far may well overflow once it is lowered.
constexpr double kNearlyFull = 0.9;
// What making room in it may cost.
constexpr double kCostOfRoom = 1.1;
constexpr size_t kShortlisted = 4;
constexpr int kMostRounds = 8;
constexpr size_t kMostSmallestOutlines = 8;
// Where a plan fits without the host, the search for one with it may take so many entries of
// tables.
constexpr double kMostWorkForHost = 2e7;
// And if the first search took this many, it goes on only if the best plan itself gains much.
constexpr double kLongSearch = 5e7;
constexpr double kLargeGainOfHost = 1.1;

std::vector<ScheduleKind> SchedulesFor(const PlanRequest& request, size_t stages) {
  if (request.options.schedule) return {*request.options.schedule};
  if (stages == 1 || !request.step.training) return {ScheduleKind::k1F1B};
  return {ScheduleKind::k1F1B, ScheduleKind::kZeroBubble};  // GPipe only ever holds more.
}

// Outlines whose cuts are fixed have their bounds set.
std::vector<Outline> AllOutlines(SearchSpace& space) {
  const PlanRequest& request = space.request();
  std::vector<Outline> shapes;
  if (request.pins.places()) {
    shapes = PinnedOutlines(space);
  } else {
    for (const std::vector<int>& sizes : StageSizes(space)) {
      Outline& shape =
          shapes.emplace_back(RoundRobin(sizes, request.options.interleave.value_or(1), 1, {}));
      for (Outline::Group& group : shape.stages)
        group.meshes = space.FreeMeshes(group.ranks.size());
      if (shape.chunk_stages.size() > sizes.size()) shape.bounds = BalancedCuts(space, shape);
    }
  }
  std::vector<Outline> outlines;
  for (Outline& shape : shapes) {
    const size_t before = outlines.size();
    shape.may_slice = true;
    for (const int count : MicrobatchCounts(request)) {
      shape.microbatches = count;
      if (outlines.size() > before && IsSpreadTooThin(space, shape)) break;
      for (const ScheduleKind schedule : SchedulesFor(request, shape.stages.size())) {
        shape.schedule = schedule;
        std::ranges::move(
            space.routed().empty() ? std::vector{shape} : RoutedOutlines(space, shape),
            std::back_inserter(outlines));
      }
    }
  }
  return outlines;
}

class AutoSearch {
 public:
  AutoSearch(SearchSpace& space, double to_beat) : space_(space), best_(to_beat) {}

  Shortlist Run(std::vector<Outline> outlines) {
    const PlanRequest& request = space_.request();
    const bool may_choose_host =
        request.step.training && !request.options.offload && HasHost(request.cluster.device) &&
        std::ranges::none_of(outlines,
                             [](const Outline& outline) { return outline.offload.has_value(); });
    // Best first. An outline's bound is at first its bare compute, and then its optimum with
    // unlimited memory, which is far quicker to find than the real one.
    std::multimap<double, Open> open;
    for (Outline& outline : outlines) {
      outline.minds_memory = false;
      const double least = PipelineSolver(space_, outline).LeastSeconds();
      open.emplace(least, Open{std::move(outline), least});
    }
    SearchBestFirst(std::move(open));
    if (may_choose_host) SearchWithHost();
    return std::move(list_);
  }

 private:
  struct Open {
    Outline outline;
    double bound = 0;
    double stride = kFirstStride;
  };

  bool MustStop() const { return space_.OutOfTime() || space_.Work() > most_work_; }

  void SearchBestFirst(std::multimap<double, Open> open) {
    while (!open.empty() && open.begin()->first <= Threshold() &&
           (!MustStop() || best_ == kInfeasible)) {
      auto next = open.extract(open.begin());
      if (Advance(next.mapped(), next.key())) {
        open.insert(std::move(next));
      } else {
        list_.bound = std::min(list_.bound, next.mapped().bound);
      }
    }
    for (const auto& [likely, rest] : open) list_.bound = std::min(list_.bound, rest.bound);
    if (!space_.request().options.interleave && !space_.request().pins.places()) Interleave();
    Refine();
    Lighten();
  }

  // Offloading can gain only what memory has cost. So it gets a second search, of the outlines that
  // are clearly faster with unlimited memory. Its best joins the shortlist, and displaces none.
  void SearchWithHost() {
    const std::vector<Candidate>& plain = list_.candidates;
    const double work = space_.Work();
    const double gain = work > kLongSearch ? kLargeGainOfHost : kGainOfHost;
    AutoSearch search(space_, plain.empty() ? best_ : best_ / gain);
    if (!plain.empty()) {
      search.most_work_ = work + kMostWorkForHost;
      Outline outline = OnItsMeshes(plain[0]);
      outline.may_offload = true;
      search.Keep(SolveOutline(space_, std::move(outline), search.best_));
      if (work > kLongSearch && search.list_.candidates.empty()) return;
    }
    for (auto& [likely, open] : unlimited_) open.outline.may_offload = true;
    search.SearchBestFirst(std::move(unlimited_));
    std::vector<Candidate>& offloading = search.list_.candidates;
    if (offloading.empty()) return;
    list_.bound = std::min(list_.bound, search.list_.bound);
    if (plain.empty()) {
      list_.candidates = std::move(offloading);
    } else {
      list_.candidates.insert(list_.candidates.begin(), std::move(offloading[0]));
    }
  }

  // In a large graph, once the simulator has a choice, only a clear gain is worth the search.
  double Threshold() const {
    return best_ * (space_.IsSmall() || list_.candidates.size() < 2 ? kMargin : kClearGain);
  }

  // Searches on from `likely`, below which it has found nothing. Returns whether more is left to
  // do.
  bool Advance(Open& open, double& likely) {
    Outline& outline = open.outline;
    outline.minds_memory |= space_.OutOfTime();
    const double threshold =
        space_.OutOfTime() ? kInfeasible : std::min(Threshold(), likely * open.stride);
    const bool is_last_try = threshold == Threshold();
    const bool found = Search(outline, threshold, open.bound);
    likely = std::max({likely, open.bound, found ? 0 : threshold});
    if (!found) {
      open.stride *= open.stride;
      return !is_last_try && open.bound < kInfeasible;
    }
    if (std::exchange(outline.minds_memory, true)) return false;
    open.stride = kFirstStride;
    unlimited_.emplace(likely, open);
    // A first plan, however poor, cuts all later searches short.
    return best_ < kInfeasible || Advance(open, likely);
  }

  // Raises the bound on the outline's table cost, and returns whether that is within the threshold.
  bool Search(Outline outline, double threshold, double& bound) {
    PipelineSolver solver(space_, outline);
    const CutResult cuts =
        outline.bounds.empty()
            ? FindCuts(space_, solver, outline.stages.size(), threshold)
            : CutResult{outline.bounds, kInfeasible, solver.Bound(outline.bounds, threshold)};
    bound = std::max(bound, cuts.bound);
    if (cuts.bounds.empty() || bound > threshold) return false;
    if (!outline.minds_memory) return true;
    std::optional<PipelineSolver::Solved> solved =
        solver.Solve(cuts.bounds, threshold, PipelineSolver::Otherwise::kGiveUp);
    if (!solved) return false;
    outline.bounds = cuts.bounds;
    Keep(Candidate{std::move(outline), std::move(*solved)});
    return true;
  }

  void Keep(std::optional<Candidate> candidate) {
    if (!candidate) return;
    const auto seconds = [](const Candidate& kept) { return kept.solved.seconds; };
    best_ = std::min(best_, seconds(*candidate));
    std::vector<Candidate>& kept = list_.candidates;
    kept.insert(std::ranges::upper_bound(kept, seconds(*candidate), {}, seconds),
                std::move(*candidate));
    if (kept.size() > kShortlisted) kept.pop_back();
  }

  // The mesh that a stage chose, with as many choices on it as are quick to search.
  MeshOption ChosenMesh(const PipelineSolver::Solved& solved, int stage) const {
    const MeshOption& chosen = solved.meshes[stage];
    return space_.TakesRoutedMeshes() ? chosen : MeshOption{chosen.mesh};
  }

  // The best outlines, on the meshes that they chose. An exchange overlaps better between chunks,
  // so with routed experts it is their stages that are kept, and the rest is open again.
  std::vector<Outline> InterleavingBases() {
    if (space_.TakesRoutedMeshes()) return RoutedNeighbours(space_, list_.candidates);
    std::vector<Outline> bases;
    for (const Candidate& candidate : list_.candidates) {
      Outline& base = bases.emplace_back(candidate.outline);
      for (int s = 0; s < std::ssize(base.stages); ++s)
        base.stages[s].meshes = {ChosenMesh(candidate.solved, s)};
    }
    return bases;
  }

  // Those pipelines again, with several chunks for each stage.
  void Interleave() {
    for (const Outline& base : InterleavingBases()) {
      const int stages = base.stages.size();
      for (int rounds = 2; rounds <= kMostRounds && stages > 1 && !MustStop(); ++rounds) {
        if (std::ssize(space_.CutPoints(1)) <= stages * rounds) break;
        Outline outline = base;
        for (int chunk = stages; chunk < stages * rounds; ++chunk)
          outline.chunk_stages.push_back(chunk % stages);
        outline.bounds = BalancedCuts(space_, outline);
        Keep(SolveOutline(space_, std::move(outline), best_));
      }
    }
  }

  void Refine() {
    if (list_.candidates.empty() || MustStop()) return;
    const Candidate& best = list_.candidates[0];
    Outline outline = best.outline;
    for (int s = 0; s < std::ssize(outline.stages); ++s) {
      outline.stages[s].meshes = {ChosenMesh(best.solved, s)};
      std::ranges::copy(space_.TakesRoutedMeshes()
                            ? FinerRoutedMeshes(space_, best, s)
                            : FinerMeshes(space_.step(), best.solved.plan, s),
                        std::back_inserter(outline.stages[s].meshes));
    }
    Keep(SolveOutline(space_, std::move(outline), best.solved.seconds * kClearGain));
  }

  // If memory is tight in the best pipeline, the simulator also gets it with smaller micro-batches.
  void Lighten() {
    if (list_.candidates.empty() || MustStop()) return;
    const PipelineSolver::Solved& best = list_.candidates[0].solved;
    Outline outline = list_.candidates[0].outline;
    bool is_tight = false;
    for (int s = 0; s < std::ssize(outline.stages); ++s) {
      is_tight |=
          best.bytes[s] > kNearlyFull * PipelineSolver(space_, outline).LoadOf(s).memory_limit;
      outline.stages[s].meshes = {ChosenMesh(best, s)};
    }
    const std::vector<int> counts = MicrobatchCounts(space_.request());
    const auto more = std::ranges::lower_bound(counts, 2 * outline.microbatches);
    if (!is_tight || outline.stages.size() == 1 || more == counts.end()) return;
    outline.microbatches = *more;
    if (space_.TakesRoutedMeshes()) outline = RoutedOutlines(space_, std::move(outline))[0];
    const auto is_same = [&](const Candidate& kept) {
      return kept.outline.microbatches == *more && kept.outline.bounds == outline.bounds;
    };
    if (std::ranges::none_of(list_.candidates, is_same))
      Keep(SolveOutline(space_, std::move(outline), best_ * kCostOfRoom));
  }

  SearchSpace& space_;
  double best_;
  double most_work_ = kInfeasible;
  Shortlist list_;
  std::multimap<double, Open> unlimited_;  // Outlines as they stood before memory was minded.
};

}  // namespace

Shortlist SearchAll(SearchSpace& space) {
  return AutoSearch(space, kInfeasible).Run(AllOutlines(space));
}

std::vector<Candidate> SearchOneStage(SearchSpace& space, double seconds,
                                      std::optional<Offload> offload) {
  std::vector<Outline> outlines = AllOutlines(space);
  std::erase_if(outlines, [](const Outline& outline) { return outline.stages.size() > 1; });
  for (Outline& outline : outlines) outline.offload = offload;
  return AutoSearch(space, seconds).Run(std::move(outlines)).candidates;
}

std::vector<Outline> SmallestOutlines(SearchSpace& space) {
  std::vector<Outline> outlines = AllOutlines(space);
  // One micro-batch has the most activations, but its gradients need no wide sums.
  const auto whole = std::ranges::find_if(outlines, [](const Outline& outline) {
    return outline.stages.size() == 1 && outline.microbatches == 1;
  });
  const std::optional<Outline> at_once = whole != outlines.end() && space.step().training &&
                                                 HasHost(space.request().cluster.device) &&
                                                 MicrobatchCounts(space.request()).size() > 1
                                             ? std::optional(*whole)
                                             : std::nullopt;
  std::map<size_t, int> most_microbatches;  // By the ranks of the first stage.
  for (const Outline& outline : outlines) {
    int& most = most_microbatches[outline.stages[0].ranks.size()];
    most = std::max(most, outline.microbatches);
  }
  std::erase_if(outlines, [&](const Outline& outline) {
    return outline.microbatches < most_microbatches[outline.stages[0].ranks.size()] ||
           outline.overlaps_exchange ||
           outline.schedule != SchedulesFor(space.request(), outline.stages.size())[0] ||
           (outline.bounds.empty() && space.request().pins.places());
  });
  // The fewest stages shard the most widely, and the most need the least gathering.
  std::ranges::stable_sort(outlines, {},
                           [](const Outline& outline) { return outline.stages.size(); });
  const size_t count = std::min(outlines.size(), kMostSmallestOutlines);
  std::vector<Outline> smallest;
  for (size_t i = 0; i < count; ++i)
    smallest.push_back(outlines[i * (outlines.size() - 1) / std::max<size_t>(count - 1, 1)]);
  if (at_once) smallest.push_back(*at_once);
  for (Outline& outline : smallest) {
    if (outline.bounds.empty()) outline.bounds = BalancedCuts(space, outline);
    outline.headroom.assign(outline.stages.size(), kInfeasible);
    outline.may_offload = true;
  }
  return smallest;
}

}  // namespace partita
