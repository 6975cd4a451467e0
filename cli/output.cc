#include "cli/output.h"

#include <unistd.h>

#include <cmath>
#include <iostream>

#include "api/text.h"
#include "cli/flag_spelling.h"

namespace partita {
namespace {

bool OnTerminal() { return isatty(STDERR_FILENO) == 1; }

std::string ClearLine() { return OnTerminal() ? "\r\033[K" : ""; }

}  // namespace

void PrintResult(const Ranks& ranks, bool as_json, const Json& json, const std::string& text) {
  if (!ranks.is_first()) return;
  std::cout << WithFlags(as_json ? json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"
                                 : text)
            << std::flush;
  if (!std::cout) throw std::runtime_error("cannot write to standard output");
}

void PrintNotice(const std::string& text) {
  std::cerr << ClearLine() + WithFlags(text) + (text.ends_with('\n') ? "" : "\n");
}

std::string WithCommas(int64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

std::string Describe(const Evaluation& evaluation) {
  return fmt::format(
      "loss {:.4f}{} on {} rows", evaluation.loss,
      evaluation.accuracy ? fmt::format(", accuracy {:.2f}%", 100 * *evaluation.accuracy) : "",
      WithCommas(evaluation.rows));
}

ProgressLine::~ProgressLine() {
  if (line_is_open_) std::cerr << '\n';
}

bool ProgressLine::IsDue(bool stays) const {
  return stays || std::chrono::steady_clock::now() - shown_ >
                      std::chrono::milliseconds(OnTerminal() ? 200 : 3000);
}

void ProgressLine::Show(const std::string& line, bool stays) {
  if (!IsDue(stays)) return;
  shown_ = std::chrono::steady_clock::now();
  line_is_open_ = OnTerminal() && !stays;
  std::cerr << ClearLine() + line + (line_is_open_ ? "" : "\n");
}

// By the clock, so validation and checkpoints count too.
std::string ProgressLine::TimeLeft(const TrainProgress& progress) const {
  const int64_t step = progress.report.step;
  if (step == *start_step_ || step == progress.total_steps) return "";
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
  const int64_t left =
      std::llround(spent.count() / (step - *start_step_) * (progress.total_steps - step));
  return fmt::format("  {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60);
}

void ProgressLine::ShowStep(const TrainProgress& progress) {
  const StepReport& report = progress.report;
  if (!start_step_) {
    start_step_ = report.step;
    start_ = std::chrono::steady_clock::now();
  }
  ++steps_;
  loss_sum_ += report.loss;
  seconds_ += report.seconds;
  items_ += progress.tokens > 0 ? progress.tokens : progress.rows;
  const bool stays = report.step == progress.total_steps || progress.evaluation;
  if (!IsDue(stays)) return;
  Show(fmt::format(
           "step {}/{}  loss {:.4f}  {}/step  {} {}/s{}{}{}", report.step, progress.total_steps,
           loss_sum_ / steps_, FormatSeconds(seconds_ / steps_), WithCommas(items_ / seconds_),
           progress.tokens > 0 ? "tokens" : "rows",
           report.routing ? fmt::format("  fullest expert {:.1f}x", report.routing->fullest_expert)
                          : "",
           TimeLeft(progress),
           progress.evaluation ? fmt::format("  validation loss {:.4f}", progress.evaluation->loss)
                               : ""),
       stays);
  steps_ = items_ = loss_sum_ = seconds_ = 0;
}

}  // namespace partita
