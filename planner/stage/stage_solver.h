#pragma once

#include <map>
#include <memory>
#include <vector>

#include "planner/solver/elimination.h"
#include "planner/stage/mesh_tables.h"
#include "planner/stage/stage_shape.h"

namespace partita {

// How a stage's costs add up in one pipeline.
struct StageLoad {
  double passes = 1;     // The micro-batches, and the bubble as so many more.
  double in_flight = 1;  // The micro-batches whose activations it holds at once.
  double memory_limit = kInfeasible;
  // The passes that weight gradients are spared, as they fill the bubble. 0 if none is put off.
  double spared_passes = 0;
  double paired_passes = 0;  // Those whose exchanges run under another micro-batch.
  double put_off = 0;        // The micro-batches whose weight gradients wait at once.

  auto operator<=>(const StageLoad&) const = default;
};

struct StageSolution {
  double seconds = kInfeasible;
  double bytes = 0;
  Assignment outer;
  std::vector<std::shared_ptr<const Assignment>> pieces;
};

// The modes that a block may take, the cheapest in time first.
using ModeList = std::vector<BlockMode>;

// Finds the best choices for stages on one mesh under one load. Each distinct piece is reduced
// once, to tables over the tensors that it shares, and those are then eliminated in their turn.
//
// Memory enters by a price on bytes. The solutions on either side of the limit are then crossed
// over, piece by piece, so that 11 layers of 32 recompute if that is what fits. On small stages,
// branch and bound closes what gap is left.
class StageSolver {
 public:
  struct Result {
    StageSolution best;  // Of infinite time if none was found that fits.
    double bound = 0;    // Nothing that fits is faster.
    bool finished = false;
  };

  // A stage as one graph over the variables of all its pieces, in seconds and in bytes.
  struct Flat {
    CostGraph seconds;
    CostGraph bytes;
    std::vector<std::vector<int>> variables_of_piece;
  };

  // It shares work with a `sibling`, which must have the same tables, modes and counts of
  // passes, and must not run at the same time.
  StageSolver(const PieceCatalog& catalog, MeshTables& tables, ModeList modes, StageLoad load,
              const StageSolver* sibling = nullptr);

  // Gives up once the bound passes `threshold`. With `any`, it also stops at a solution within it.
  // `likely_price` is only a guess, such as another mesh's last price.
  const Result& Solve(const StageShape& shape, double threshold, bool any = false,
                      double likely_price = 0);
  // Whether that call would return at once.
  bool Knows(const StageShape& shape, double threshold, bool any);
  double last_price() const;
  // Both ignore the memory limit.
  StageSolution Fastest(const StageShape& shape);
  StageSolution Smallest(const StageShape& shape);

  Flat Flatten(const StageShape& shape);
  // Writes a solution into a plan, whose stage must have this mesh.
  void Apply(const PlacedStage& stage, const StageSolution& solution, int stage_index, Plan& plan);

 private:
  struct Weights;
  struct ReducedPiece;
  struct Priced;
  struct Common;

  ModeList ModesOf(const Piece& piece) const;
  std::vector<int> SizesOf(const std::vector<Variable>& variables, size_t modes);
  Table Price(const Term& term, const std::vector<int>& sizes, const ModeList& modes,
              const Weights& weights);
  Cost SecondsWeights(const Term& term, BlockMode mode) const;
  // With the seconds of a whole step in `once_seconds`.
  Cost CostOf(const std::vector<Term>& terms, const std::vector<int>& sizes,
              const Assignment& choices, BlockMode mode);
  void Add(const Cost& cost, StageSolution& total) const;
  ReducedPiece& Reduce(int piece, double price);
  Priced SolveAt(const StageShape& shape, double price);
  StageSolution Combine(const StageShape& shape, const Priced& front, const Priced& back,
                        size_t split);
  StageSolution CrossOver(const StageShape& shape, const Priced& fits, const Priced& overflows);
  void CloseGap(const StageShape& shape, double price, Result& result);
  bool HasChoices(const StageShape& shape);

  const PieceCatalog& catalog_;
  MeshTables& tables_;
  const ModeList modes_;
  const StageLoad load_;
  const std::shared_ptr<Common> common_;
  std::map<const StageShape*, Result> results_;
};

}  // namespace partita
