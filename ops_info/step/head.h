#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops_info/step/step_graph.h"

namespace partita {

// The operators from a model's last product to each row's cross-entropy, where nothing else needs
// the logits. They can then run together on blocks of rows; see docs/head.md.
struct Head {
  // What becomes of the product and its bias, y: the logits are `scale` y, or with a cap,
  // `cap` tanh(`scale` y).
  struct Squash {
    double scale = 1;
    std::optional<double> cap;
  };

  OperatorId product = kNone;  // Of the rows, and of the weight.
  TensorUse::Operand bias;     // If there is one.
  OperatorId sums = kNone;     // It reads the logits and the labels.
  OperatorId losses = kNone;   // It gives each row's loss.
  OperatorId top = kNone;      // In evaluation, it gives each row's likeliest class.

  // Where the product's result is read on its way to the loss. `top` is not among them.
  std::vector<TensorUse::Operand> logit_readers;
  // All of the head's operators, in order.
  std::vector<OperatorId> operators;
  // In training: those that take the rows' losses to the total, in order. Their gradients need none
  // of those values, so they may run after the head's.
  std::vector<OperatorId> followers;

  int64_t classes = 0;
  int64_t width = 0;
  bool classes_first = false;  // The weight is [classes, width], and not [width, classes].
  Squash squash;
  int64_t ignored_label = 0;

  bool Has(OperatorId op) const;
  bool IsFollowedBy(OperatorId op) const;
  OperatorId Last() const;
};

// Nothing if the step has no such operators, or so few classes that their logits are small. Of
// several heads, it is the one with the most logits.
std::optional<Head> FindHead(const StepGraph& step);

}  // namespace partita
