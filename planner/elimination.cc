#include "planner/elimination.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

namespace partita {
namespace {

int64_t EntriesOf(const std::vector<int>& scope, const std::vector<int>& sizes) {
  int64_t entries = 1;
  for (const int v : scope) entries *= sizes[v];
  return entries;
}

// For each entry of a table over `outer`, in order, the place of the same choices in one over
// `scope`. Variables that only `scope` has take their first choice.
std::vector<int32_t> PlacesIn(const std::vector<int>& scope, const std::vector<int>& outer,
                              const std::vector<int>& sizes) {
  std::vector<int32_t> places(EntriesOf(outer, sizes));
  int64_t filled = 1;
  for (const int v : outer | std::views::reverse) {
    int32_t stride = 0;
    for (const int own : scope) stride = stride * sizes[own] + (own == v ? 1 : 0);
    for (int choice = 1; choice < sizes[v]; ++choice) {
      for (int64_t i = 0; i < filled; ++i)
        places[choice * filled + i] = places[i] + choice * stride;
    }
    filled *= sizes[v];
  }
  return places;
}

// A table whose last variable is the one being eliminated, so that its choices lie side by side.
struct Aligned {
  std::vector<int> scope;
  std::vector<double> values;
};

// Adds each table to the widest one that covers it.
std::vector<Aligned> Align(std::vector<Table> tables, int variable, const std::vector<int>& sizes) {
  std::ranges::stable_sort(tables, std::greater(),
                           [](const Table& table) { return table.scope.size(); });
  std::vector<Aligned> aligned;
  for (const Table& table : tables) {
    auto host = std::ranges::find_if(aligned, [&](const Aligned& wider) {
      return std::ranges::all_of(table.scope,
                                 [&](int v) { return std::ranges::count(wider.scope, v) > 0; });
    });
    if (host == aligned.end()) {
      host = aligned.insert(host, {table.scope, std::vector<double>(table.values->size())});
      std::ranges::stable_partition(host->scope, [&](int v) { return v != variable; });
    }
    const std::vector<int32_t> places = PlacesIn(table.scope, host->scope, sizes);
    for (size_t i = 0; i < places.size(); ++i) host->values[i] += (*table.values)[places[i]];
  }
  return aligned;
}

double LeastSum(const double* a, const double* b, int count) {
  double least = kInfeasible;
#pragma omp simd reduction(min : least)
  for (int i = 0; i < count; ++i) least = least < a[i] + b[i] ? least : a[i] + b[i];
  return least;
}

Table MinimizeOut(const std::vector<Table>& tables, int variable, const std::vector<int>& sizes) {
  const std::vector<Aligned> aligned = Align(tables, variable, sizes);
  std::vector<int> scope;
  for (const Aligned& table : aligned)
    scope.insert(scope.end(), table.scope.begin(), table.scope.end() - 1);
  std::ranges::sort(scope);
  scope.erase(std::unique(scope.begin(), scope.end()), scope.end());

  std::vector<std::vector<int32_t>> rows;
  for (const Aligned& table : aligned) rows.push_back(PlacesIn(table.scope, scope, sizes));
  const int count = sizes[variable];
  std::vector<double> values(EntriesOf(scope, sizes));
  std::vector<double> others(count);
  for (size_t entry = 0; entry < values.size(); ++entry) {
    const auto row = [&](size_t t) { return &aligned[t].values[rows[t][entry]]; };
    const double* second = aligned.size() == 1 ? others.data() : row(1);
    for (size_t t = 2; t < aligned.size(); ++t) {
      std::transform(second, second + count, row(t), others.begin(), std::plus());
      second = others.data();
    }
    values[entry] = LeastSum(row(0), second, count);
  }
  return {std::move(scope), std::make_shared<std::vector<double>>(std::move(values))};
}

// The table with the variables in `fixed` set to their choices.
Table Conditioned(const Table& table, const std::vector<bool>& fixed, const std::vector<int>& sizes,
                  const Assignment& choices) {
  std::vector<int> scope;
  int64_t base = 0;
  for (const int v : table.scope) {
    base = base * sizes[v] + (fixed[v] ? choices[v] : 0);
    if (!fixed[v]) scope.push_back(v);
  }
  if (scope.size() == table.scope.size()) return table;
  std::vector<double> values;
  for (const int32_t place : PlacesIn(table.scope, scope, sizes))
    values.push_back((*table.values)[base + place]);
  return {std::move(scope), std::make_shared<std::vector<double>>(std::move(values))};
}

}  // namespace

int64_t IndexIn(const std::vector<int>& scope, const std::vector<int>& sizes,
                const Assignment& choices) {
  int64_t index = 0;
  for (const int v : scope) index = index * sizes[v] + choices[v];
  return index;
}

double CostAt(const std::vector<Table>& tables, const std::vector<int>& sizes,
              const Assignment& choices) {
  double cost = 0;
  for (const Table& table : tables) cost += (*table.values)[IndexIn(table.scope, sizes, choices)];
  return cost;
}

Elimination Eliminate(const CostGraph& graph, const EliminationOrder& order) {
  Elimination result;
  std::vector<size_t> turn(graph.sizes.size(), order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    turn[order[i].variable] = i;
    result.buckets.push_back({order[i].variable});
  }
  const auto file = [&](Table table) {
    size_t first = order.size();
    for (const int v : table.scope) first = std::min(first, turn[v]);
    (first == order.size() ? result.rest : result.buckets[first].tables)
        .push_back(std::move(table));
  };
  for (const Table& table : graph.tables) file(table);
  for (size_t i = 0; i < order.size(); ++i) {
    const auto& [variable, tables] = result.buckets[i];
    if (order[i].relaxed) {
      for (const Table& table : tables) file(MinimizeOut({table}, variable, graph.sizes));
    } else if (!tables.empty()) {
      file(MinimizeOut(tables, variable, graph.sizes));
    }
  }
  return result;
}

void Elimination::Decode(const std::vector<int>& sizes, Assignment& choices) const {
  for (const auto& [variable, tables] : buckets | std::views::reverse) {
    int best = 0;
    double least = kInfeasible;
    for (int& choice = choices[variable] = 0; choice < sizes[variable]; ++choice) {
      const double cost = CostAt(tables, sizes, choices);
      if (cost < least) std::tie(best, least) = std::tie(choice, cost);
    }
    choices[variable] = best;
  }
}

Minimum Minimize(const CostGraph& graph, const EliminationOrder& order) {
  Minimum minimum{Assignment(graph.sizes.size())};
  const Elimination elimination = Eliminate(graph, order);
  elimination.Decode(graph.sizes, minimum.choices);
  minimum.cost = minimum.bound = CostAt(elimination.rest, graph.sizes, minimum.choices);

  // The relaxed variables keep their choices, and the rest are solved again, exactly, for those.
  std::vector<bool> fixed(graph.sizes.size());
  EliminationOrder exact;
  for (const EliminationStep& step : order) {
    fixed[step.variable] = step.relaxed;
    if (!step.relaxed) exact.push_back(step);
  }
  if (exact.size() == order.size()) return minimum;
  CostGraph conditioned{graph.sizes};
  for (const Table& table : graph.tables) {
    conditioned.tables.push_back(Conditioned(table, fixed, graph.sizes, minimum.choices));
  }
  Eliminate(conditioned, exact).Decode(graph.sizes, minimum.choices);
  minimum.cost = CostAt(graph.tables, graph.sizes, minimum.choices);
  return minimum;
}

}  // namespace partita
