#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "api/train.h"

namespace partita {

using Json = nlohmann::ordered_json;

// Prints a command's result on the first rank's standard output.
void PrintResult(const Ranks& ranks, bool as_json, const Json& json, const std::string& text);

// On standard error, in place of any progress line.
void PrintNotice(const std::string& text);

// Such as "1,234,567".
std::string WithCommas(int64_t count);

// Such as "loss 0.2871, accuracy 90.23% on 10,000 rows".
std::string Describe(const Evaluation& evaluation);

// Progress on standard error: one line that is redrawn on a terminal, and elsewhere a new line
// every few seconds.
class ProgressLine {
 public:
  ~ProgressLine();

  // A line that `stays` is always shown, and never drawn over.
  void Show(const std::string& line, bool stays);
  void ShowStep(const TrainProgress& progress);

 private:
  bool IsDue(bool stays) const;
  std::string TimeLeft(const TrainProgress& progress) const;

  std::chrono::steady_clock::time_point shown_;
  bool line_is_open_ = false;
  // Of the steps since the last line.
  int64_t steps_ = 0;
  double loss_sum_ = 0;
  double seconds_ = 0;
  int64_t items_ = 0;  // Tokens, or else rows.
  // The end of the first step, which also warms up.
  std::chrono::steady_clock::time_point start_;
  std::optional<int64_t> start_step_;
};

}  // namespace partita
