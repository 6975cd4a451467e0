#include "planner/stage/stage_solver.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace partita {
namespace {

// Seconds for each byte, at which memory is all that counts.
constexpr double kHighestPrice = 1;
// Prices are rounded to this many steps for each doubling, so that stages share reduced pieces.
constexpr double kPriceSteps = 4;
constexpr int kMostPrices = 16;
constexpr size_t kMostVariablesToBranchOn = 120;
constexpr int64_t kMostVisits = 20'000;
constexpr double kRounding = 1e-9;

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
  double memory = 0;
};

struct StageSolver::ReducedPiece {
  struct Decoded {
    std::shared_ptr<const Assignment> choices;
    Cost cost;
  };

  std::vector<int> sizes;
  Elimination elimination;
  // Piece::outer, then any that could not be eliminated within the limit on tables.
  std::vector<int> kept;
  std::map<Assignment, Decoded> decoded;  // By the choices of those.
};

// The best solution at one price on bytes.
struct StageSolver::Priced {
  double price = 0;
  double bound = 0;  // On seconds + price * bytes.
  std::vector<int> sizes;
  Assignment choices;                  // The stage's variables, then those that pieces passed up.
  std::vector<std::vector<int>> kept;  // For each piece, where its kept variables are in that.
  StageSolution solution;
};

// What solvers can share that differ only in the memory that they have and hold.
struct StageSolver::Common {
  // By piece, the price on bytes, and those on the bytes that one micro-batch saves and puts off.
  std::map<std::tuple<int, double, double, double>, std::unique_ptr<ReducedPiece>> reduced;
  std::map<const StageShape*, double> unlimited_bounds;
  std::map<std::pair<const StageShape*, bool>, EliminationOrder> orders;
  std::map<int, bool> has_choices;  // By piece.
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

Table StageSolver::Price(const Term& term, const std::vector<int>& sizes, const ModeList& modes,
                         const Weights& weights) {
  const CostTable& costs = tables_.TableOf(term.key);
  const bool minds_putting_off =
      load_.spared_passes > 0 && !(costs.weight_seconds.empty() && costs.hidden_seconds.empty() &&
                                   costs.put_off_bytes.empty());
  const auto paid = [&](BlockMode mode) {
    const int m = static_cast<int>(mode);
    return std::tuple(term.redone[m], term.held[m] && !costs.saved_bytes.empty(),
                      term.deferrable[m] && minds_putting_off);
  };
  const bool by_mode =
      std::ranges::any_of(modes, [&](BlockMode mode) { return paid(mode) != paid(modes[0]); });
  const size_t count = by_mode ? modes.size() : 1;
  auto values = std::make_shared<std::vector<double>>(costs.entries * count);
  for (size_t m = 0; m < count; ++m) {
    Cost own = weights.time ? SecondsWeights(term, modes[m]) : Cost();
    own.bytes = weights.memory;
    own.saved_bytes = term.held[static_cast<int>(modes[m])] ? weights.memory * load_.in_flight : 0;
    own.put_off_bytes =
        term.deferrable[static_cast<int>(modes[m])] ? weights.memory * load_.put_off : 0;
    costs.Weigh(own, values->data() + m * costs.entries);
  }
  std::vector<int> scope = term.scope;
  if (by_mode) scope.insert(scope.begin(), Piece::kModeVariable);
  return {Varying(std::move(scope), sizes), std::move(values)};
}

Cost StageSolver::CostOf(const std::vector<Term>& terms, const std::vector<int>& sizes,
                         const Assignment& choices, BlockMode mode) {
  Cost sum;
  for (const Term& term : terms) {
    const Cost cost = tables_.TableOf(term.key).At(IndexIn(term.scope, sizes, choices));
    sum.once_seconds += Weighed(cost, SecondsWeights(term, mode));
    sum.bytes += cost.bytes;
    if (term.deferrable[static_cast<int>(mode)]) sum.bytes += load_.put_off * cost.put_off_bytes;
    sum.saved_bytes += term.held[static_cast<int>(mode)] ? cost.saved_bytes : 0;
  }
  return sum;
}

void StageSolver::Add(const Cost& cost, StageSolution& total) const {
  total.seconds += cost.once_seconds;
  total.bytes += cost.bytes + load_.in_flight * cost.saved_bytes;
}

StageSolver::ReducedPiece& StageSolver::Reduce(int id, double price) {
  std::unique_ptr<ReducedPiece>& reduced =
      common_->reduced[{id, price, price * load_.in_flight, price * load_.put_off}];
  if (reduced) return *reduced;
  const Piece& piece = catalog_.piece(id);
  ModeList modes = ModesOf(piece);
  if (price == 0) modes.resize(1);
  CostGraph graph{SizesOf(piece.variables, modes.size())};
  for (const Term& term : piece.terms)
    graph.tables.push_back(Price(term, graph.sizes, modes, {true, price}));
  std::vector<bool> settled(graph.sizes.size());
  for (const int v : piece.outer) settled[v] = true;
  const EliminationOrder order = FindOrder(graph, &settled);

  reduced = std::make_unique<ReducedPiece>(graph.sizes, Elimination(), piece.outer);
  reduced->elimination = Eliminate(std::move(graph), order);
  tables_.work += reduced->elimination.Entries();
  reduced->elimination.rest = Merged(std::move(reduced->elimination.rest), reduced->sizes);
  for (const EliminationStep& step : order) settled[step.variable] = true;
  for (int v = 0; v < std::ssize(settled); ++v) {
    if (!settled[v]) reduced->kept.push_back(v);
  }
  return *reduced;
}

StageSolver::Priced StageSolver::SolveAt(const StageShape& shape, double price) {
  Priced priced{.price = price};
  CostGraph graph{SizesOf(shape.variables, 1)};
  for (const Term& term : shape.terms)
    graph.tables.push_back(Price(term, graph.sizes, {BlockMode::kNone}, {true, price}));
  for (const StageShape::Member& member : shape.members) {
    const ReducedPiece& reduced = Reduce(member.piece, price);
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
  EliminationOrder& order = common_->orders[{&shape, price > 0}];
  if (order.empty()) order = FindOrder(graph);
  Minimum minimum = Minimize(std::move(graph), order);
  tables_.work += minimum.entries;
  priced.bound = minimum.bound;
  priced.choices = std::move(minimum.choices);
  priced.solution = Combine(shape, priced, priced, 0);
  return priced;
}

// The pieces before `split` choose as in `front`, and the others as in `back`. A shared tensor
// goes with the first piece to use it, and the piece at the seam adapts to its neighbours.
StageSolution StageSolver::Combine(const StageShape& shape, const Priced& front, const Priced& back,
                                   size_t split) {
  StageSolution solution{.seconds = 0};
  int front_variables = 0;
  for (size_t p = 0; p < split; ++p) {
    for (const int v : shape.members[p].outer) front_variables = std::max(front_variables, v + 1);
  }
  for (int v = 0; v < std::ssize(shape.variables); ++v) {
    const int with = shape.variables[v].kind == Variable::Kind::kSharding ? v - 1 : v;
    solution.outer.push_back((with < front_variables ? front : back).choices[v]);
  }
  Add(CostOf(shape.terms, front.sizes, solution.outer, BlockMode::kNone), solution);

  Assignment kept;
  for (size_t p = 0; p < shape.members.size(); ++p) {
    const Priced& side = p < split ? front : back;
    const Piece& piece = catalog_.piece(shape.members[p].piece);
    ReducedPiece& reduced = Reduce(shape.members[p].piece, side.price);
    kept.clear();
    for (const int v : side.kept[p])
      kept.push_back(v < std::ssize(solution.outer) ? solution.outer[v] : side.choices[v]);
    const auto [entry, is_new] = reduced.decoded.try_emplace(kept);
    if (is_new) {
      Assignment choices(reduced.sizes.size());
      for (size_t k = 0; k < kept.size(); ++k) choices[reduced.kept[k]] = kept[k];
      reduced.elimination.Decode(reduced.sizes, choices);
      const Cost cost = CostOf(piece.terms, reduced.sizes, choices,
                               ModesOf(piece)[choices[Piece::kModeVariable]]);
      entry->second = {std::make_shared<Assignment>(std::move(choices)), cost};
    }
    solution.pieces.push_back(entry->second.choices);
    Add(entry->second.cost, solution);
  }
  return solution;
}

StageSolution StageSolver::CrossOver(const StageShape& shape, const Priced& fits,
                                     const Priced& overflows) {
  StageSolution best = fits.solution;
  for (size_t too_few = 0, enough = shape.members.size(); enough - too_few > 1;) {
    const size_t split = (too_few + enough) / 2;
    StageSolution mixed = Combine(shape, fits, overflows, split);
    (mixed.bytes <= load_.memory_limit ? enough : too_few) = split;
    if (mixed.bytes <= load_.memory_limit && mixed.seconds < best.seconds) best = std::move(mixed);
  }
  return best;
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
  return HasChoices(shape) ? SolveAt(shape, 0).solution : StageSolution();
}

StageSolution StageSolver::Smallest(const StageShape& shape) {
  return HasChoices(shape) ? SolveAt(shape, kHighestPrice).solution
                           : StageSolution{.bytes = kInfeasible};
}

bool StageSolver::Knows(const StageShape& shape, double threshold, bool any) {
  Result& result = results_[&shape];
  result.bound = std::max(result.bound, common_->unlimited_bounds[&shape]);
  return result.finished || result.bound > threshold ||
         (any && result.best.seconds <= threshold && result.best.seconds < kInfeasible);
}

const StageSolver::Result& StageSolver::Solve(const StageShape& shape, double threshold, bool any,
                                              double likely_price) {
  Result& result = results_[&shape];
  const auto settled = [&] { return Knows(shape, threshold, any); };
  if (settled()) return result;
  if (!HasChoices(shape)) return result = {{}, kInfeasible, true};

  const double limit = load_.memory_limit;
  std::optional<Priced> fits, overflows;
  const auto try_price = [&](double price) {
    Priced priced = SolveAt(shape, price);
    result.bound = std::max(result.bound, priced.bound - (price == 0 ? 0 : price * limit));
    if (price == 0) common_->unlimited_bounds[&shape] = priced.bound;
    const bool does_fit = priced.solution.bytes <= limit;
    if (does_fit && priced.solution.seconds < result.best.seconds) result.best = priced.solution;
    (does_fit ? fits : overflows) = std::move(priced);
    return settled();
  };
  // A stage of another shape has likely settled near the right price, and reduced its pieces there.
  double& last_price = common_->last_price;
  if (last_price > 0 && try_price(last_price)) return result;
  if (!overflows && try_price(0)) return result;
  if (!fits && last_price == 0 && likely_price > 0) {
    last_price = likely_price;
    if (try_price(last_price)) return result;
  }
  if (overflows && !fits) try_price(kHighestPrice);
  if (!fits) return result = {{}, kInfeasible, true};
  if (settled()) return result;

  // Each price is the one at which the two solutions so far cost the same.
  for (int round = 0; round < kMostPrices && overflows; ++round) {
    const double even = (fits->solution.seconds - overflows->solution.seconds) /
                        (overflows->solution.bytes - fits->solution.bytes);
    if (even <= 0) break;
    const double steps = std::log2(even) * kPriceSteps;
    double price = std::exp2(std::floor(steps) / kPriceSteps);
    if (price <= overflows->price) price = std::exp2(std::ceil(steps) / kPriceSteps);
    if (price >= fits->price || price <= overflows->price) break;
    last_price = price;
    if (try_price(price)) return result;
  }
  result.finished = true;
  if (!overflows) return result;
  StageSolution mixed = CrossOver(shape, *fits, *overflows);
  if (mixed.seconds < result.best.seconds) result.best = std::move(mixed);
  CloseGap(shape, last_price, result);
  return result;
}

StageSolver::Flat StageSolver::Flatten(const StageShape& shape) {
  Flat flat;
  std::vector<int> sizes = SizesOf(shape.variables, 1);
  const auto add = [&](const Term& term, const std::vector<int>& own_sizes, const ModeList& modes,
                       const std::vector<int>& names) {
    flat.seconds.tables.push_back(Renamed(Price(term, own_sizes, modes, {true, 0}), names));
    flat.bytes.tables.push_back(Renamed(Price(term, own_sizes, modes, {false, 1}), names));
  };
  for (const Term& term : shape.terms)
    add(term, sizes, {BlockMode::kNone}, RankRange(sizes.size()));
  for (const StageShape::Member& member : shape.members) {
    const Piece& piece = catalog_.piece(member.piece);
    const std::vector<int> own_sizes = SizesOf(piece.variables, ModesOf(piece).size());
    std::vector<int>& names = flat.variables_of_piece.emplace_back(own_sizes.size(), kNone);
    for (size_t k = 0; k < piece.outer.size(); ++k) names[piece.outer[k]] = member.outer[k];
    for (size_t v = 0; v < names.size(); ++v) {
      if (names[v] != kNone) continue;
      names[v] = sizes.size();
      sizes.push_back(own_sizes[v]);
    }
    for (const Term& term : piece.terms) add(term, own_sizes, ModesOf(piece), names);
  }
  flat.seconds.sizes = flat.bytes.sizes = sizes;
  return flat;
}

void StageSolver::CloseGap(const StageShape& shape, double price, Result& result) {
  size_t variables = 0;
  for (const StageShape::Member& member : shape.members)
    variables += catalog_.piece(member.piece).variables.size();
  if (variables > kMostVariablesToBranchOn || result.best.seconds <= result.bound * (1 + kRounding))
    return;
  const Flat flat = Flatten(shape);
  const Minimum minimum = MinimizeWithin(flat.seconds, flat.bytes, load_.memory_limit, price,
                                         result.best.seconds, kMostVisits);
  result.bound = std::max(result.bound, minimum.bound);
  if (minimum.choices.empty()) return;
  result.best = {minimum.cost,
                 CostAt(flat.bytes.tables, flat.bytes.sizes, minimum.choices),
                 {minimum.choices.begin(), minimum.choices.begin() + shape.variables.size()}};
  for (const std::vector<int>& names : flat.variables_of_piece) {
    auto choices = std::make_shared<Assignment>();
    for (const int v : names) choices->push_back(minimum.choices[v]);
    result.best.pieces.push_back(std::move(choices));
  }
}

void StageSolver::Apply(const PlacedStage& stage, const StageSolution& solution, int stage_index,
                        Plan& plan) {
  const StepGraph& step = catalog_.step();
  StageLayouts& layouts = plan.layouts[stage_index];
  const auto apply = [&](const std::vector<Variable>& variables,
                         const std::vector<int32_t>& subjects, const Assignment& choices) {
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
  };
  apply(stage.shape->variables, stage.subjects, solution.outer);
  for (size_t p = 0; p < stage.pieces.size(); ++p) {
    const PlacedPiece& placed = *stage.pieces[p];
    const Piece& piece = catalog_.piece(placed.piece);
    apply(piece.variables, placed.subjects, *solution.pieces[p]);
    const BlockMode mode = ModesOf(piece)[(*solution.pieces[p])[Piece::kModeVariable]];
    for (OperatorId op = placed.range.first; op < placed.range.last; ++op) {
      plan.operators[op].recompute = RecomputeOf(mode, step.operators[op]);
    }
  }
}

}  // namespace partita
