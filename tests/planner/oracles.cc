#include "tests/planner/oracles.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

#include "graph/shape.h"

namespace partita {
namespace {

struct Exhaustive {
  const CostGraph& seconds;
  const CostGraph& bytes;
  double limit;
  Assignment choices = Assignment(seconds.sizes.size());
  // The tables whose last variable is the one before each place.
  std::vector<std::vector<size_t>> complete_at{choices.size() + 1};
  double best = kInfeasible;

  double Run() {
    for (size_t t = 0; t < seconds.tables.size(); ++t) {
      const std::vector<int>& scope = seconds.tables[t].scope;
      complete_at[scope.empty() ? 0 : std::ranges::max(scope) + 1].push_back(t);
    }
    Visit(0, 0, 0);
    return best;
  }

  void Visit(size_t set, double time, double memory) {
    for (const size_t t : complete_at[set]) {
      size_t index = 0;
      for (const int v : seconds.tables[t].scope) index = index * seconds.sizes[v] + choices[v];
      time += (*seconds.tables[t].values)[index];
      memory += (*bytes.tables[t].values)[index];
    }
    if (time >= best || memory > limit) return;
    if (set == choices.size()) {
      best = time;
      return;
    }
    for (choices[set] = 0; choices[set] < seconds.sizes[set]; ++choices[set])
      Visit(set + 1, time, memory);
  }
};

// A binary for each choice of each variable, and for each entry of a table a share that must agree
// with them. Times are in units of `unit`, and bytes in shares of the limit.
std::string IntegerProgramme(const CostGraph& seconds, const CostGraph& bytes, double limit,
                             double unit) {
  std::string objective, memory, rows, binaries;
  for (size_t v = 0; v < seconds.sizes.size(); ++v) {
    for (int choice = 0; choice < seconds.sizes[v]; ++choice) {
      rows += fmt::format(" + x{}_{}", v, choice);
      binaries += fmt::format(" x{}_{}\n", v, choice);
    }
    rows += " = 1\n";
  }
  for (size_t t = 0; t < seconds.tables.size(); ++t) {
    const std::vector<int>& scope = seconds.tables[t].scope;
    Shape shape, index(scope.size());
    for (const int v : scope) shape.push_back(seconds.sizes[v]);
    std::map<std::string, std::string> shares_of_choice;
    size_t entry = 0;
    do {
      const std::string share = fmt::format("e{}_{}", t, entry);
      objective += fmt::format(" + {:.12f} {}\n", (*seconds.tables[t].values)[entry] / unit, share);
      memory += fmt::format(" + {:.12f} {}\n", (*bytes.tables[t].values)[entry] / limit, share);
      for (size_t i = 0; i < scope.size(); ++i)
        shares_of_choice[fmt::format("x{}_{}", scope[i], index[i])] += " + " + share;
      if (scope.empty()) rows += share + " = 1\n";
      ++entry;
    } while (NextIndex(index, shape));
    for (const auto& [choice, shares] : shares_of_choice)
      rows += fmt::format("{} - {} = 0\n", shares, choice);
  }
  return fmt::format("Minimize\n obj:{}Subject To\n{} <= 1\n{}Binary\n{}End\n", objective, memory,
                     rows, binaries);
}

}  // namespace

double BruteForce(const CostGraph& seconds, const CostGraph& bytes, double limit) {
  return Exhaustive{seconds, bytes, limit}.Run();
}

double BruteForce(const CostGraph& seconds) { return BruteForce(seconds, seconds, kInfeasible); }

double SolveWithHighs(const CostGraph& seconds, const CostGraph& bytes, double limit) {
  const std::string stem = ::testing::TempDir() + "programme";
  const double unit = CostAt(seconds.tables, seconds.sizes, Assignment(seconds.sizes.size())) / 1e4;
  std::ofstream(stem + ".lp") << IntegerProgramme(seconds, bytes, limit, unit);
  std::ofstream(stem + ".options")
      << "mip_rel_gap = 0\nthreads = 1\nlog_file = " << stem << ".log\n";
  const std::string command = fmt::format(
      R"("$HIGHS" --options_file '{0}.options' --solution_file '{0}.txt' '{0}.lp' >/dev/null)",
      stem);
  EXPECT_NE(std::getenv("HIGHS"), nullptr) << "run the tests with ./dev test";
  std::remove((stem + ".txt").c_str());
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)

  std::ifstream solution(stem + ".txt");
  std::string verdict;
  for (std::string word; solution >> word;) {
    if (word == "status") solution >> verdict;
    if (verdict == "Infeasible") return kInfeasible;
    if (double value = 0; word == "Objective" && verdict == "Optimal" && solution >> value)
      return value * unit;
  }
  ADD_FAILURE() << "HiGHS ended with status " << status << " and the verdict '" << verdict << "'";
  return 0;
}

}  // namespace partita
