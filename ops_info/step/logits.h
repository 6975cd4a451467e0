#pragma once

#include <optional>

#include "graph/graph.h"

namespace partita {

struct ClassHints {
  std::optional<int> axis;      // The user's word, which decides.
  std::optional<Shape> labels;  // Of the data's labels, rows first.
};

// Cross-entropy reads logits with their classes last. If the model's first output is something
// else, this gives the model with such logits as a further output, before its own:
//   - the classes move from the axis that the last layer or Softmax gives them;
//   - probabilities go back to the logits that they came from, or else to their logarithms;
//   - a single score z becomes the two classes (0, z), which gives binary cross-entropy.
// Throws InputError where the graph leaves the meaning open.
std::optional<Graph> WithLogitsFirst(const Graph& model, const ClassHints& hints);

}  // namespace partita
