#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <string>

#include "api/train.h"

namespace partita {

using Json = nlohmann::ordered_json;

// Prints a command's result on the first rank's standard output.
void PrintResult(const Ranks& ranks, bool as_json, const Json& json, const std::string& text);

// Such as "1,234,567".
std::string WithCommas(int64_t count);

// Progress on standard error: one line that is redrawn on a terminal, and elsewhere a new line
// every few seconds.
class ProgressLine {
 public:
  ~ProgressLine();

  void Show(const std::string& line, bool is_last);
  void ShowStep(const TrainProgress& progress);

 private:
  bool IsDue(bool is_last) const;

  std::chrono::steady_clock::time_point shown_;
  bool line_is_open_ = false;
  // Of the steps since the last line.
  int64_t steps_ = 0;
  double loss_sum_ = 0;
  double seconds_ = 0;
};

}  // namespace partita
