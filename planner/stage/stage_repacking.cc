// The part of StageSolver that meets two limits at once. Crossing over mixes two solutions, and a
// stage that fills both its device and its host needs three.

#include <algorithm>
#include <map>
#include <utility>

#include "planner/stage/stage_solver.h"

namespace partita {

struct StageSolver::Repacking {
  Knapsack knapsack;
  // For each group, its options and its pieces. The first is the stage's own terms, and has none.
  std::vector<std::vector<BlockChoice>> options;
  std::vector<std::vector<size_t>> members;

  // The earlier blocks take the options that hold less, as more compute follows to hide copies.
  StageSolution Unpack(const Knapsack::Packing& packing, StageSolution solution) const {
    solution.demand = knapsack.DemandOf(packing);
    solution.outer_state_price =
        options[0][std::ranges::find(packing[0], 1) - packing[0].begin()].state_price;
    for (size_t g = 1; g < packing.size(); ++g) {
      std::vector<int> order = RankRange(options[g].size());
      std::ranges::stable_sort(
          order, {}, [&](int option) { return knapsack.groups[g].options[option].bytes; });
      auto member = members[g].begin();
      for (const int option : order) {
        for (int i = 0; i < packing[g][option]; ++i)
          solution.pieces[*member++].block = options[g][option];
      }
    }
    return solution;
  }
};

StageSolver::Repacking StageSolver::RepackingOf(const StageShape& shape,
                                                const StageSolution& solution) {
  Repacking repacking{{.limit = load_.memory_limit, .host_limit = load_.host.memory_limit}};
  // Nothing leaves at a price of 0, and all that may at the highest.
  const auto add_group = [&](const std::vector<Term>& terms, const std::vector<int>& sizes,
                             const Assignment& choices, const auto& blocks_at) {
    std::vector<BlockChoice>& options = repacking.options.emplace_back();
    for (const BytePrices for_activations : {BytePrices(), kHighestPrices}) {
      for (BlockChoice block : blocks_at(for_activations)) {
        for (const BytePrices for_state : {BytePrices(), kHighestPrices}) {
          block.state_price = load_.host.StatePrice(for_state);
          if (std::ranges::count(options, block) == 0) options.push_back(block);
        }
      }
    }
    Knapsack::Group& group = repacking.knapsack.groups.emplace_back();
    for (const BlockChoice& block : options)
      group.options.push_back(DemandOf(SumsOf(terms, sizes, choices, block), block));
    repacking.members.emplace_back();
  };
  add_group(shape.terms, SizesOf(shape.variables, 1), solution.outer,
            [](BytePrices) { return std::vector<BlockChoice>(1); });
  repacking.knapsack.groups[0].items = 1;

  std::map<const Assignment*, size_t> groups;
  for (size_t p = 0; p < shape.members.size(); ++p) {
    const int id = shape.members[p].piece;
    const Assignment& choices = *solution.pieces[p].choices;
    const auto [entry, is_new] = groups.try_emplace(&choices, repacking.options.size());
    if (is_new) {
      const Piece& piece = catalog_.piece(id);
      add_group(piece.terms, SizesOf(piece.variables, 1), choices,
                [&](BytePrices prices) { return BlocksAt(id, prices); });
    }
    ++repacking.knapsack.groups[entry->second].items;
    repacking.members[entry->second].push_back(p);
  }
  return repacking;
}

StageSolution StageSolver::Leanest(const StageShape& shape, const StageSolution& solution) {
  const Repacking repacking = RepackingOf(shape, solution);
  return repacking.Unpack(repacking.knapsack.Leanest(), solution);
}

std::optional<BytePrices> StageSolver::Repack(const StageShape& shape,
                                              const StageSolution& solution, Result& result) {
  const Repacking repacking = RepackingOf(shape, solution);
  const Knapsack& knapsack = repacking.knapsack;
  Knapsack::Packing packing = knapsack.Leanest();
  if (!knapsack.Holds(knapsack.DemandOf(packing))) return std::nullopt;
  Offer(repacking.Unpack(knapsack.Improved(std::move(packing)), solution), result);
  return knapsack.BestPrices();
}

}  // namespace partita
