#pragma once

#include <vector>

#include "cost_model/cluster.h"
#include "planner/request.h"
#include "planner/stage/piece.h"

namespace partita {

// What fusion leaves of a plain kernel. One that takes in its neighbours has more work than before,
// and those have none.
struct Remains {
  double launches = 1;
  double work = 1;  // A factor on the time that is not the launch's.

  double Seconds(const Device& device, double plain_seconds) const {
    return launches * device.kernel_seconds + work * (plain_seconds - device.kernel_seconds);
  }
};

// What the fusion passes do to a model, so that the tables price the kernels that will run and yet
// know no pattern. It runs the passes on a sample program, and compares the steps before and after.
// Each figure is the mean over the operators of one kind, or the tensors of one class.
class FusionSurvey {
 public:
  struct OfNode {
    Remains joined;
    Remains parted;       // Where traffic follows the operator, so that no reader joins it.
    double deposits = 0;  // How often it is a product that adds to a parameter's gradient itself.
    // For a product in FP8: what the kernels that only quantise its activations move, in bytes for
    // each element of those.
    double quantizing = 0;
  };

  // How often a fused kernel reaches through an operand's value, and through its gradient.
  struct OfOperand {
    double value = 0;
    double gradient = 0;
    double unsaved =
        0;  // How often the backward pass computes the value in passing, and keeps none.
  };

  struct OfKind {
    std::vector<OfNode> nodes;
    std::vector<OfOperand> inputs, outputs;
  };

  struct OfTensor {
    Remains gradient_sum{0, 0};
    // How often a parameter's gradient joins its sum with no kernel for that: in the product that
    // makes it, or scattered there without ever being whole.
    double in_product = 0;
    double scattered = 0;
    double fp8_copies = 0;  // Of a parameter: one for each way in which products in FP8 read it.
  };

  FusionSurvey(const PieceCatalog& catalog, const PlanRequest& request);

  // For the kind of an OperatorClass.
  const OfKind& kind(int id) const { return kinds_[id]; }
  const OfTensor& tensor(int tensor_class) const { return tensors_[tensor_class]; }

  // The time of a node on operands of these local types.
  double NodeSeconds(int kind, NodeId node, const OpTypes& types, const Device& device,
                     bool is_parted, bool accumulates) const;

 private:
  class Surveyor;

  const StepGraph& step_;
  std::vector<OfKind> kinds_;
  std::vector<OfTensor> tensors_;
};

}  // namespace partita
