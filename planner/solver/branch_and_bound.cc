#include <algorithm>

#include "planner/solver/elimination.h"

namespace partita {
namespace {

// Choices that the rounding of sums cannot tell apart count as equal.
constexpr double kTolerance = 1e-12;

// Sets variables in the reverse of their elimination. A bucket then says exactly how much a choice
// adds to the best that the remaining variables can do, for priced time and for memory alike.
class BranchAndBound {
 public:
  BranchAndBound(const CostGraph& priced, const CostGraph& memory, const EliminationOrder& order,
                 double limit, double price, double known, int64_t most_visits)
      : sizes_(priced.sizes),
        priced_(Eliminate(priced, order)),
        memory_(Eliminate(memory, order)),
        limit_(limit),
        price_(price),
        visits_left_(most_visits),
        choices_(sizes_.size()),
        best_{.cost = known} {}

  Minimum Run() {
    Visit(priced_.buckets.size(), CostAt(priced_.rest, sizes_, choices_),
          CostAt(memory_.rest, sizes_, choices_));
    best_.bound = visits_left_ > 0 ? best_.cost : 0;
    return best_;
  }

 private:
  struct Branch {
    double priced = 0;
    double memory = 0;
    int choice = 0;
  };

  void Visit(size_t unset, double priced, double memory) {
    if (memory > limit_ || priced - price_ * limit_ >= best_.cost * (1 - kTolerance) ||
        --visits_left_ <= 0)
      return;
    if (unset == 0) {
      if (priced - price_ * memory < best_.cost) best_ = {choices_, priced - price_ * memory};
      return;
    }
    const int variable = priced_.buckets[unset - 1].variable;
    std::vector<Branch> branches;
    for (int& choice = choices_[variable] = 0; choice < sizes_[variable]; ++choice) {
      branches.push_back({CostAt(priced_.buckets[unset - 1].tables, sizes_, choices_),
                          CostAt(memory_.buckets[unset - 1].tables, sizes_, choices_), choice});
    }
    std::ranges::stable_sort(branches, {}, &Branch::priced);
    const double least_memory = std::ranges::min(branches, {}, &Branch::memory).memory;
    for (const Branch& branch : branches) {
      choices_[variable] = branch.choice;
      Visit(unset - 1, priced + branch.priced - branches[0].priced,
            memory + branch.memory - least_memory);
    }
  }

  const std::vector<int>& sizes_;
  const Elimination priced_;
  const Elimination memory_;
  const double limit_;
  const double price_;
  int64_t visits_left_;
  Assignment choices_;
  Minimum best_;
};

}  // namespace

Minimum MinimizeWithin(const CostGraph& time, const CostGraph& memory, double limit, double price,
                       double known, int64_t most_visits) {
  const EliminationOrder order = FindOrder(time);
  if (std::ranges::any_of(order, &EliminationStep::relaxed)) return {.cost = known};
  CostGraph priced{time.sizes};
  for (size_t t = 0; t < time.tables.size(); ++t) {
    auto values = std::make_shared<std::vector<double>>(*time.tables[t].values);
    for (size_t i = 0; i < values->size(); ++i)
      (*values)[i] += price * (*memory.tables[t].values)[i];
    priced.tables.push_back({time.tables[t].scope, std::move(values)});
  }
  return BranchAndBound(priced, memory, order, limit, price, known, most_visits).Run();
}

}  // namespace partita
