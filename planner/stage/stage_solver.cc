#include "planner/stage/stage_solver.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "cost_model/host_link.h"

namespace partita {
namespace {

// Prices are rounded to this many steps for each doubling, so that stages share reduced pieces.
constexpr double kPriceSteps = 4;
constexpr int kMostPrices = 16;
constexpr size_t kMostVariablesToBranchOn = 120;
constexpr int64_t kMostVisits = 20'000;
constexpr double kRounding = 1e-9;
// A block that runs again in slices still holds about so many tensors like its input.
constexpr double kTensorsBesideSlices = 6;
constexpr double kBlocksUnderWay = 2;  // To the host, or back.

// Variables with one choice are left out, since they would only widen the elimination.
std::vector<int> Varying(std::vector<int> scope, const std::vector<int>& sizes) {
  std::erase_if(scope, [&](int v) { return sizes[v] == 1; });
  return scope;
}

Table Renamed(Table table, const std::vector<int>& names) {
  for (int& v : table.scope) v = names[v];
  return table;
}

}  // namespace

struct StageSolver::Weights {
  bool time = true;
  BytePrices bytes;
};

struct StageSolver::ReducedPiece {
  struct Decoded {
    StageSolution::OfPiece solution;
    Sums sums;
  };

  std::vector<BlockChoice> blocks;
  std::vector<int> sizes;
  Elimination elimination;
  // Piece::outer, then any that could not be eliminated within the limit on tables.
  std::vector<int> kept;
  std::map<Assignment, Decoded> decoded;  // By the choices of those.
};

// The best solution at some prices on bytes.
struct StageSolver::Priced {
  BytePrices prices;
  double bound = 0;  // On the seconds, with the bytes at those prices.
  std::vector<int> sizes;
  Assignment choices;                  // The stage's variables, then those that pieces passed up.
  std::vector<std::vector<int>> kept;  // For each piece, where its kept variables are in that.
  StageSolution solution;
};

// What solvers can share that differ only in the memory that they have and hold.
struct StageSolver::Common {
  // By piece, the prices on bytes, and those on the bytes that one micro-batch saves and puts off.
  std::map<std::tuple<int, BytePrices, double, double>, std::unique_ptr<ReducedPiece>> reduced;
  std::map<std::pair<int, BlockMode>, std::optional<double>> copy_seconds;
  std::map<const StageShape*, double> unlimited_bounds;
  std::map<std::pair<const StageShape*, bool>, EliminationOrder> orders;
  std::map<std::pair<int, size_t>, EliminationOrder> piece_orders;  // By piece and count of modes.
  std::map<int, bool> has_choices;                                  // By piece.
  double last_price = 0;
};

StageSolver::StageSolver(const PieceCatalog& catalog, MeshTables& tables, ModeList modes,
                         StageLoad load, const StageSolver* sibling)
    : catalog_(catalog),
      tables_(tables),
      modes_(std::move(modes)),
      load_(load),
      common_(sibling != nullptr ? sibling->common_ : std::make_shared<Common>()) {}

double StageSolver::last_price() const { return common_->last_price; }

ModeList StageSolver::ModesOf(const Piece& piece) const {
  ModeList modes = modes_;
  if (!piece.has_quadratic && modes.size() > 1) std::erase(modes, BlockMode::kQuadratic);
  return modes;
}

// How much of a copy is hidden depends on its size, for which the least of the tables stands.
std::optional<double> StageSolver::CopySeconds(int piece, BlockMode mode) {
  const auto [entry, is_new] = common_->copy_seconds.try_emplace({piece, mode});
  if (!is_new) return entry->second;
  double bytes = 0;
  for (const Term& term : catalog_.piece(piece).terms) {
    const CostTable& costs = tables_.TableOf(term.key);
    if (!term.held[static_cast<int>(mode)] || costs.saved_bytes.empty()) continue;
    const Cost least =
        costs.At(std::ranges::min_element(costs.saved_bytes) - costs.saved_bytes.begin());
    bytes += least.saved_bytes - least.fused_bytes;
  }
  if (bytes > 0) entry->second = load_.passes * load_.host.ExposedSeconds(bytes);
  return entry->second;
}

std::vector<BlockChoice> StageSolver::BlocksAt(int piece, BytePrices prices) {
  const HostUse use = load_.host.activations;
  const double worth = use == HostUse::kIfItPays ? (prices.device - prices.host) * load_.in_flight
                       : use == HostUse::kAlways ? kInfeasible
                                                 : 0;
  std::vector<BlockChoice> blocks;
  for (const BlockMode mode : ModesOf(catalog_.piece(piece))) {
    const std::optional<double> copy = worth > 0 ? CopySeconds(piece, mode) : std::nullopt;
    blocks.push_back({mode, copy < worth ? copy : std::nullopt, load_.host.StatePrice(prices)});
  }
  return blocks;
}

BlockChoice StageSolver::OuterAt(BytePrices prices) const {
  return {.state_price = load_.host.StatePrice(prices)};
}

std::vector<int> StageSolver::SizesOf(const std::vector<Variable>& variables, size_t modes) {
  std::vector<int> sizes;
  for (const Variable variable : variables) {
    sizes.push_back(variable.kind == Variable::Kind::kMode ? modes
                    : variable.kind == Variable::Kind::kSharding
                        ? tables_.shardings().size()
                        : tables_.LayoutsOf(variable).size());
  }
  return sizes;
}

// How often a step pays each of a table's times.
Cost StageSolver::SecondsWeights(const Term& term, BlockMode mode) const {
  const int m = static_cast<int>(mode);
  const bool is_put_off = load_.spared_passes > 0 && term.deferrable[m];
  return {.seconds = load_.passes,
          .redo_seconds = term.redone[m] ? load_.passes : 0,
          .weight_seconds = is_put_off ? -load_.spared_passes : 0,
          .hidden_seconds = is_put_off ? load_.passes : 0,
          .paired_seconds = -load_.paired_passes,
          .once_seconds = 1};
}

Table StageSolver::Price(const Term& term, const std::vector<int>& sizes,
                         const std::vector<BlockChoice>& blocks, const Weights& weights) {
  const CostTable& costs = tables_.TableOf(term.key);
  const bool minds_putting_off =
      load_.spared_passes > 0 && !(costs.weight_seconds.empty() && costs.hidden_seconds.empty() &&
                                   costs.put_off_bytes.empty());
  const auto paid = [&](const BlockChoice& block) {
    const int m = static_cast<int>(block.mode);
    // On the host, what a saved byte costs depends on the mode.
    const int held = load_.host.activations == HostUse::kNever ? 0 : m;
    return std::tuple(term.redone[m], term.held[m] && !costs.saved_bytes.empty() ? held : kNone,
                      term.deferrable[m] && minds_putting_off);
  };
  const bool by_mode = std::ranges::any_of(
      blocks, [&](const BlockChoice& block) { return paid(block) != paid(blocks[0]); });
  const size_t count = by_mode ? blocks.size() : 1;
  auto values = std::make_shared<std::vector<double>>(costs.entries * count);
  const auto [device, host] = weights.bytes;
  const double time = weights.time ? 1 : 0;
  for (size_t b = 0; b < count; ++b) {
    const auto& [mode, copy_seconds, state_price] = blocks[b];
    Cost own = weights.time ? SecondsWeights(term, mode) : Cost();
    own.bytes = device;
    if (term.held[static_cast<int>(mode)]) {
      own.saved_bytes =
          copy_seconds ? time * *copy_seconds + host * load_.in_flight : device * load_.in_flight;
      if (copy_seconds) own.fused_bytes = -own.saved_bytes;
    }
    if (term.deferrable[static_cast<int>(mode)]) own.put_off_bytes = device * load_.put_off;
    double* const sums = values->data() + b * costs.entries;
    costs.Weigh(own, sums);
    for (size_t i = 0; i < costs.state_bytes.size() && state_price > 0; ++i) {
      const Cost cost = costs.At(i);
      if (MovesState(cost, state_price))
        sums[i] += time * cost.offload_seconds - (device - host) * cost.state_bytes;
    }
  }
  std::vector<int> scope = term.scope;
  if (by_mode) scope.insert(scope.begin(), Piece::kModeVariable);
  return {Varying(std::move(scope), sizes), std::move(values)};
}

StageSolver::Sums StageSolver::SumsOf(const std::vector<Term>& terms, const std::vector<int>& sizes,
                                      const Assignment& choices, const BlockChoice& block) {
  const int mode = static_cast<int>(block.mode);
  Sums sums;
  for (const Term& term : terms) {
    const Cost cost = tables_.TableOf(term.key).At(IndexIn(term.scope, sizes, choices));
    sums.seconds += Weighed(cost, SecondsWeights(term, block.mode));
    sums.bytes += cost.bytes;
    (term.held[mode] ? sums.saved_bytes : sums.dropped_bytes) += cost.saved_bytes;
    if (term.held[mode]) sums.fused_bytes += cost.fused_bytes;
    if (term.deferrable[mode]) sums.put_off_bytes += cost.put_off_bytes;
    if (MovesState(cost, block.state_price)) {
      sums.seconds += cost.offload_seconds;
      sums.state_on_host += cost.state_bytes;
    }
  }
  return sums;
}

Demand StageSolver::DemandOf(const Sums& sums, const BlockChoice& block) const {
  Demand demand{sums.seconds, sums.bytes - sums.state_on_host + load_.put_off * sums.put_off_bytes,
                sums.state_on_host};
  double in_pass = std::min(sums.dropped_bytes, kTensorsBesideSlices * sums.saved_bytes);
  if (block.copy_seconds) {
    const double copied = sums.saved_bytes - sums.fused_bytes;
    demand.seconds += *block.copy_seconds * copied;
    demand.host_bytes += load_.in_flight * copied;
    in_pass += kBlocksUnderWay * copied;
  } else {
    demand.bytes += load_.in_flight * sums.saved_bytes;
  }
  const double in_update = std::min<double>(sums.state_on_host, kStagingBytes);
  demand.temporary_bytes = std::max(std::max(in_pass, in_update) - load_.host.uncounted_bytes, 0.0);
  return demand;
}

void StageSolver::Offer(const StageSolution& solution, Result& result) const {
  if (solution.bytes() <= load_.memory_limit &&
      solution.demand.host_bytes <= load_.host.memory_limit &&
      solution.seconds() < result.best.seconds())
    result.best = solution;
}

StageSolver::ReducedPiece& StageSolver::Reduce(int id, BytePrices prices) {
  std::unique_ptr<ReducedPiece>& reduced =
      common_
          ->reduced[{id, prices, prices.device * load_.in_flight, prices.device * load_.put_off}];
  if (reduced) return *reduced;
  const Piece& piece = catalog_.piece(id);
  std::vector<BlockChoice> blocks = BlocksAt(id, prices);
  // To recompute saves time only where it spares copies.
  if (prices.device == 0 && load_.host.activations != HostUse::kAlways) blocks.resize(1);
  CostGraph graph{SizesOf(piece.variables, blocks.size())};
  for (const Term& term : piece.terms)
    graph.tables.push_back(Price(term, graph.sizes, blocks, {true, prices}));
  std::vector<bool> settled(graph.sizes.size());
  for (const int v : piece.outer) settled[v] = true;
  // Prices change the tables' values, but not their scopes.
  EliminationOrder& order = common_->piece_orders[{id, blocks.size()}];
  if (order.empty()) order = FindOrder(graph, &settled);

  reduced =
      std::make_unique<ReducedPiece>(std::move(blocks), graph.sizes, Elimination(), piece.outer);
  reduced->elimination = Eliminate(std::move(graph), order);
  tables_.work += reduced->elimination.Entries();
  reduced->elimination.rest = Merged(std::move(reduced->elimination.rest), reduced->sizes);
  for (const EliminationStep& step : order) settled[step.variable] = true;
  for (int v = 0; v < std::ssize(settled); ++v) {
    if (!settled[v]) reduced->kept.push_back(v);
  }
  return *reduced;
}

StageSolver::Priced StageSolver::SolveAt(const StageShape& shape, BytePrices prices) {
  Priced priced{.prices = prices};
  CostGraph graph{SizesOf(shape.variables, 1)};
  for (const Term& term : shape.terms)
    graph.tables.push_back(Price(term, graph.sizes, {OuterAt(prices)}, {true, prices}));
  for (const StageShape::Member& member : shape.members) {
    const ReducedPiece& reduced = Reduce(member.piece, prices);
    std::vector<int>& places = priced.kept.emplace_back(member.outer);
    std::vector<int> names(reduced.sizes.size());
    for (size_t k = 0; k < reduced.kept.size(); ++k) {
      if (k == places.size()) {
        places.push_back(graph.sizes.size());
        graph.sizes.push_back(reduced.sizes[reduced.kept[k]]);
      }
      names[reduced.kept[k]] = places[k];
    }
    for (const Table& table : reduced.elimination.rest)
      graph.tables.push_back(Renamed(table, names));
  }
  priced.sizes = graph.sizes;
  // Above a price of 0, the tables have the same scopes whatever the price.
  EliminationOrder& order = common_->orders[{&shape, prices.device > 0}];
  if (order.empty()) order = FindOrder(graph);
  Minimum minimum = Minimize(std::move(graph), order);
  tables_.work += minimum.entries;
  priced.bound = minimum.bound;
  priced.choices = std::move(minimum.choices);
  priced.solution = Combine(shape, priced, priced, 0);
  return priced;
}

double StageSolver::BoundOf(const Priced& priced) const {
  const auto [device, host] = priced.prices;
  return priced.bound - (device == 0 ? 0 : device * load_.memory_limit) -
         (host == 0 ? 0 : host * load_.host.memory_limit);
}

// The pieces before `split` choose as in `front`, and the others as in `back`. A shared tensor
// goes with the first piece to use it, and the piece at the seam adapts to its neighbours.
StageSolution StageSolver::Combine(const StageShape& shape, const Priced& front, const Priced& back,
                                   size_t split) {
  StageSolution solution;
  int front_variables = 0;
  for (size_t p = 0; p < split; ++p) {
    for (const int v : shape.members[p].outer) front_variables = std::max(front_variables, v + 1);
  }
  for (int v = 0; v < std::ssize(shape.variables); ++v) {
    const int with = shape.variables[v].kind == Variable::Kind::kSharding ? v - 1 : v;
    solution.outer.push_back((with < front_variables ? front : back).choices[v]);
  }
  const BlockChoice outer = OuterAt((split > 0 ? front : back).prices);
  solution.outer_state_price = outer.state_price;
  solution.demand = DemandOf(SumsOf(shape.terms, front.sizes, solution.outer, outer), outer);

  Assignment kept;
  for (size_t p = 0; p < shape.members.size(); ++p) {
    const Priced& side = p < split ? front : back;
    const Piece& piece = catalog_.piece(shape.members[p].piece);
    ReducedPiece& reduced = Reduce(shape.members[p].piece, side.prices);
    kept.clear();
    for (const int v : side.kept[p])
      kept.push_back(v < std::ssize(solution.outer) ? solution.outer[v] : side.choices[v]);
    const auto [entry, is_new] = reduced.decoded.try_emplace(kept);
    if (is_new) {
      Assignment choices(reduced.sizes.size());
      for (size_t k = 0; k < kept.size(); ++k) choices[reduced.kept[k]] = kept[k];
      reduced.elimination.Decode(reduced.sizes, choices);
      const BlockChoice& block = reduced.blocks[choices[Piece::kModeVariable]];
      const Sums sums = SumsOf(piece.terms, reduced.sizes, choices, block);
      entry->second = {{std::make_shared<Assignment>(std::move(choices)), block}, sums};
    }
    solution.pieces.push_back(entry->second.solution);
    solution.demand.Add(DemandOf(entry->second.sums, entry->second.solution.block));
  }
  return solution;
}

void StageSolver::CrossOver(const StageShape& shape, const Priced& fits, const Priced& overflows,
                            Result& result) {
  for (size_t too_few = 0, enough = shape.members.size(); enough - too_few > 1;) {
    const size_t split = (too_few + enough) / 2;
    const StageSolution mixed = Combine(shape, fits, overflows, split);
    (mixed.bytes() <= load_.memory_limit ? enough : too_few) = split;
    Offer(mixed, result);
  }
}

// The layouts of `fits` were chosen as if the host were free. Packing them shows what it is worth,
// and that price gives better layouts and a better bound.
void StageSolver::MeetBothLimits(const StageShape& shape, const Priced& fits, Result& result) {
  std::optional<BytePrices> prices = Repack(shape, fits.solution, result);
  if (!prices) prices = Repack(shape, SolveAt(shape, kHighestPrices).solution, result);
  if (result.best.seconds() == kInfeasible) result.bound = kInfeasible;
  if (!prices || fits.solution.demand.host_bytes <= load_.host.memory_limit) return;
  const Priced priced = SolveAt(shape, *prices);
  result.bound = std::max(result.bound, BoundOf(priced));
  Repack(shape, priced.solution, result);
}

bool StageSolver::HasChoices(const StageShape& shape) {
  return std::ranges::all_of(shape.members, [&](const StageShape::Member& member) {
    const auto [entry, is_new] = common_->has_choices.try_emplace(member.piece);
    if (is_new)
      entry->second =
          std::ranges::count(SizesOf(catalog_.piece(member.piece).variables, 1), 0) == 0;
    return entry->second;
  });
}

StageSolution StageSolver::Fastest(const StageShape& shape) {
  return HasChoices(shape) ? SolveAt(shape, {}).solution : StageSolution();
}

StageSolution StageSolver::Smallest(const StageShape& shape) {
  if (!HasChoices(shape)) return {{kInfeasible, kInfeasible}};
  const StageSolution solution = SolveAt(shape, kHighestPrices).solution;
  return solution.demand.host_bytes > load_.host.memory_limit ? Leanest(shape, solution) : solution;
}

bool StageSolver::Knows(const StageShape& shape, double threshold, bool any) {
  Result& result = results_[&shape];
  result.bound = std::max(result.bound, common_->unlimited_bounds[&shape]);
  return result.finished || result.bound > threshold ||
         (any && result.best.seconds() <= threshold && result.best.seconds() < kInfeasible);
}

const StageSolver::Result& StageSolver::Solve(const StageShape& shape, double threshold, bool any,
                                              double likely_price) {
  Result& result = results_[&shape];
  const auto settled = [&] { return Knows(shape, threshold, any); };
  if (settled()) return result;
  if (!HasChoices(shape)) return result = {{}, kInfeasible, true};

  std::optional<Priced> fits, overflows;  // On the device.
  const auto try_prices = [&](BytePrices prices) {
    Priced priced = SolveAt(shape, prices);
    result.bound = std::max(result.bound, BoundOf(priced));
    if (prices.device == 0) common_->unlimited_bounds[&shape] = priced.bound;
    Offer(priced.solution, result);
    const bool does_fit = priced.solution.bytes() <= load_.memory_limit;
    (does_fit ? fits : overflows) = std::move(priced);
    return settled();
  };
  // A stage of another shape has likely settled near the right price, and reduced its pieces there.
  double& last_price = common_->last_price;
  if (last_price > 0 && try_prices({last_price})) return result;
  if (!overflows && try_prices({})) return result;
  if (!fits && last_price == 0 && likely_price > 0) {
    last_price = likely_price;
    if (try_prices({last_price})) return result;
  }
  if (overflows && !fits) try_prices(kHighestPrices);
  if (!fits) return result = {{}, kInfeasible, true};
  if (settled()) return result;

  // Each price is the one at which the two solutions so far cost the same.
  for (int round = 0; round < kMostPrices && overflows; ++round) {
    const double even = (fits->solution.seconds() - overflows->solution.seconds()) /
                        (overflows->solution.bytes() - fits->solution.bytes());
    if (even <= 0) break;
    const double steps = std::log2(even) * kPriceSteps;
    double price = std::exp2(std::floor(steps) / kPriceSteps);
    if (price <= overflows->prices.device) price = std::exp2(std::ceil(steps) / kPriceSteps);
    if (price >= fits->prices.device || price <= overflows->prices.device) break;
    last_price = price;
    if (try_prices({price})) return result;
  }
  result.finished = true;
  if (overflows) CrossOver(shape, *fits, *overflows, result);
  // Temporaries are no sum over the blocks, so one price cannot weigh them either.
  if (fits->solution.demand.host_bytes > load_.host.memory_limit ||
      (overflows && overflows->solution.demand.temporary_bytes > 0))
    MeetBothLimits(shape, *fits, result);
  if (overflows) CloseGap(shape, last_price, result);
  return result;
}

StageSolver::Flat StageSolver::Flatten(const StageShape& shape) {
  Flat flat;
  std::vector<int> sizes = SizesOf(shape.variables, 1);
  const auto add = [&](const Term& term, const std::vector<int>& own_sizes,
                       const std::vector<BlockChoice>& blocks, const std::vector<int>& names) {
    flat.seconds.tables.push_back(Renamed(Price(term, own_sizes, blocks, {true}), names));
    flat.bytes.tables.push_back(Renamed(Price(term, own_sizes, blocks, {false, {1}}), names));
  };
  for (const Term& term : shape.terms) add(term, sizes, {OuterAt({})}, RankRange(sizes.size()));
  for (const StageShape::Member& member : shape.members) {
    const Piece& piece = catalog_.piece(member.piece);
    const std::vector<BlockChoice> blocks = BlocksAt(member.piece, {});
    const std::vector<int> own_sizes = SizesOf(piece.variables, blocks.size());
    std::vector<int>& names = flat.variables_of_piece.emplace_back(own_sizes.size(), kNone);
    for (size_t k = 0; k < piece.outer.size(); ++k) names[piece.outer[k]] = member.outer[k];
    for (size_t v = 0; v < names.size(); ++v) {
      if (names[v] != kNone) continue;
      names[v] = sizes.size();
      sizes.push_back(own_sizes[v]);
    }
    for (const Term& term : piece.terms) add(term, own_sizes, blocks, names);
  }
  flat.seconds.sizes = flat.bytes.sizes = sizes;
  return flat;
}

void StageSolver::CloseGap(const StageShape& shape, double price, Result& result) {
  size_t variables = 0;
  for (const StageShape::Member& member : shape.members)
    variables += catalog_.piece(member.piece).variables.size();
  if (variables > kMostVariablesToBranchOn ||
      result.best.seconds() <= result.bound * (1 + kRounding))
    return;
  const Flat flat = Flatten(shape);
  const Minimum minimum = MinimizeWithin(flat.seconds, flat.bytes, load_.memory_limit, price,
                                         result.best.seconds(), kMostVisits);
  if (!load_.host.HasChoice()) result.bound = std::max(result.bound, minimum.bound);
  if (minimum.choices.empty()) return;
  const BlockChoice outer = OuterAt({});
  StageSolution solution{
      .outer = {minimum.choices.begin(), minimum.choices.begin() + shape.variables.size()},
      .outer_state_price = outer.state_price};
  solution.demand = DemandOf(SumsOf(shape.terms, flat.bytes.sizes, solution.outer, outer), outer);
  for (size_t p = 0; p < shape.members.size(); ++p) {
    auto choices = std::make_shared<Assignment>();
    for (const int v : flat.variables_of_piece[p]) choices->push_back(minimum.choices[v]);
    const int id = shape.members[p].piece;
    const Piece& piece = catalog_.piece(id);
    const BlockChoice block = BlocksAt(id, {})[(*choices)[Piece::kModeVariable]];
    solution.demand.Add(
        DemandOf(SumsOf(piece.terms, SizesOf(piece.variables, 1), *choices, block), block));
    solution.pieces.push_back({std::move(choices), block});
  }
  Offer(solution, result);
}

void StageSolver::Apply(const PlacedStage& stage, const StageSolution& solution, int stage_index,
                        Plan& plan) {
  const StepGraph& step = catalog_.step();
  StageLayouts& layouts = plan.layouts[stage_index];
  const auto apply = [&](const std::vector<Variable>& variables, const std::vector<Term>& terms,
                         const std::vector<int32_t>& subjects, const Assignment& choices,
                         double state_price) {
    for (size_t v = 0; v < variables.size(); ++v) {
      const int32_t subject = subjects[v];
      if (variables[v].kind == Variable::Kind::kStrategy) {
        plan.operators[subject].strategy = tables_.LayoutsOf(variables[v])[choices[v]];
      } else if (variables[v].kind == Variable::Kind::kSharding) {
        const Layout use = tables_.LayoutsOf(variables[v - 1])[choices[v - 1]];
        layouts.parameters[subject] = ShardParameter(
            step.types[subject], use, tables_.shardings()[choices[v]], {tables_.mesh()});
      } else if (variables[v].kind == Variable::Kind::kShared && !step.IsParameter(subject)) {
        layouts.shared[subject] = tables_.LayoutsOf(variables[v])[choices[v]];
      }
    }
    if (state_price == 0) return;
    const std::vector<int> sizes = SizesOf(variables, 1);
    for (const Term& term : terms) {
      if (MovesState(tables_.TableOf(term.key).At(IndexIn(term.scope, sizes, choices)),
                     state_price))
        layouts.parameters.at(subjects[term.scope[0]]).state_on_host = true;
    }
  };
  apply(stage.shape->variables, stage.shape->terms, stage.subjects, solution.outer,
        solution.outer_state_price);
  for (size_t p = 0; p < stage.pieces.size(); ++p) {
    const PlacedPiece& placed = *stage.pieces[p];
    const Piece& piece = catalog_.piece(placed.piece);
    const auto& [choices, block] = solution.pieces[p];
    apply(piece.variables, piece.terms, placed.subjects, *choices, block.state_price);
    for (OperatorId op = placed.range.first; op < placed.range.last; ++op) {
      plan.operators[op].recompute = RecomputeOf(block.mode, step.operators[op]);
      plan.operators[op].offload = block.copy_seconds.has_value();
    }
  }
}

}  // namespace partita
