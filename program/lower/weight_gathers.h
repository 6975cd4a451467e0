#pragma once

#include <deque>
#include <vector>

#include "program/lower/reshard_lowering.h"
#include "program/lower/stage_context.h"

namespace partita {

// Where the optimizer's state is sharded further than the weights, a rank updates only its part of
// them. This gathers the parts beside the next step's first forward pass, in portions, each of
// which travels while the one before it is used. All its steps are marked `once`.
class WeightGathers {
 public:
  struct Weight {
    TensorId tensor = kNone;
    Held master;
    Held storage;
  };

  // Emits the start of the first portion.
  WeightGathers(const StageContext& context, ReshardLowering& reshard,
                const std::vector<Weight>& weights);

  // For each operator of the first micro-batch's forward passes, in order.
  void Before(OperatorId op);

 private:
  struct Portion {
    OperatorId first_reader = kNone;
    std::vector<Weight> weights;
    ReshardQueue queue;
  };

  void MakePortions(const std::vector<Weight>& weights);
  void Start(Portion& portion);
  // Readies portion `due`, which may be negative, and takes those after it one collective further.
  void Turn(int due);

  const StageContext& context_;
  ReshardLowering& reshard_;
  std::deque<Portion> portions_;
  int depth_ = 1;  // The most collectives on any weight's way.
  int next_ = 0;
};

}  // namespace partita
