#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "planner/request.h"
#include "planner/stage/mesh_tables.h"
#include "planner/stage/stage_shape.h"
#include "planner/stage/stage_solver.h"

namespace partita {

// All that the searches of one request share: the graph's pieces, the places where it can be cut,
// and the tables made so far. For one thread at a time.
class SearchSpace {
 public:
  explicit SearchSpace(const PlanRequest& request);

  const PlanRequest& request() const { return request_; }
  const StepGraph& step() const { return request_.step; }
  const PieceCatalog& pieces() const { return pieces_; }
  StageCatalog& stages() { return stages_; }
  const ModeList& modes() const { return modes_; }
  bool OutOfTime() const { return std::chrono::steady_clock::now() > deadline_; }

  // Whether the graph is small enough to be cut after any operator, and searched exhaustively.
  bool IsSmall() const;
  // The places where a chunk may begin or end, 0 and the end included: enough for `chunks`, if
  // the graph has that many.
  std::vector<OperatorId> CutPoints(int chunks) const;
  // Whether a cut here leaves each running statistic with the operators that read it.
  bool CanCutAt(OperatorId place) const { return can_cut_[place]; }
  // The bytes of activations and gradients that pass a place, for micro-batches of `rows`.
  double PassingBytes(OperatorId place, int64_t rows) const;

  // What no choices for these operators can beat on one micro-batch.
  double LeastSeconds(OperatorRange range, const Device& device, int ranks, int64_t rows);

  // Every mesh of one or two axes, and those that pinned strategies call for.
  std::vector<MeshOption> FreeMeshes(int ranks) const;
  MeshTables& TablesFor(const std::vector<int>& ranks, const MeshOption& option, int microbatches);
  // The entries of all the tables that have been eliminated so far, which is what takes the time.
  int64_t Work() const;

 private:
  // Sums over the operators before each place.
  struct Prefix {
    std::vector<double> work_seconds;
    std::vector<double> launch_seconds;
  };

  const Prefix& PrefixFor(const Device& device, int64_t rows);

  const PlanRequest& request_;
  const std::chrono::steady_clock::time_point deadline_;
  PieceCatalog pieces_;
  StageCatalog stages_;
  ModeList modes_;
  std::vector<bool> can_cut_;
  std::vector<double> passing_for_row_;
  std::vector<double> passing_fixed_;
  double parameter_elements_ = 0;
  std::map<std::pair<Device, int64_t>, Prefix> prefixes_;
  std::map<std::pair<MeshLinks, int64_t>, std::unique_ptr<Resharder>> resharders_;
  std::map<std::tuple<const Resharder*, std::shared_ptr<const Restrictions>, bool>,
           std::unique_ptr<MeshTables>>
      tables_;
};

// The rows of the largest micro-batch.
inline int64_t RowsOf(int64_t batch, int microbatches) {
  return (batch + microbatches - 1) / microbatches;
}

}  // namespace partita
