#pragma once

#include <cstdint>
#include <string>

#include "tests/training/scenario.h"

namespace partita {

// A small classifier of tokens whose layers are experts with a routing bias. Its outputs are the
// logits, and then each layer's shares and ids.
struct BiasedModel {
  static constexpr int64_t kRows = 7;
  static constexpr int64_t kLength = 5;
  static constexpr int64_t kWords = 11;
  static constexpr int64_t kChoices = 2;

  // Such as "1.router", "1.bias", "1.up" or "1.down".
  static std::string Name(int layer, const char* part);

  // With a batch in which a third of the labels are ignored.
  Scenario ToTrain(const Arrays& weights = {}) const;

  int layers = 2;
  int64_t experts = 6;
  bool has_documents = false;
};

}  // namespace partita
