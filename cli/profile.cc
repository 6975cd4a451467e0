#include "cli/profile.h"

#include <algorithm>
#include <cmath>

#include "api/text.h"

namespace partita {
namespace {

bool HasRoofline(const ProfileRow& row) { return row.roofline_seconds > 0 && row.seconds > 0; }

std::string TableOf(std::span<const ProfileRow> rows, double step_seconds, const char* title) {
  constexpr const char* kLine = "{:>6} {:>10} {:>6} {:>8} {:>9} {:>7}  {}\n";
  std::string text =
      fmt::format(kLine, "share", "time", "calls", "roofline", "GFLOP/s", "GB/s", title);
  for (const ProfileRow& row : rows) {
    const auto rate = [&](double amount, double unit, const char* suffix = "") {
      return HasRoofline(row) ? fmt::format("{:.0f}{}", amount / row.seconds / unit, suffix) : "";
    };
    text += fmt::format(
        kLine, fmt::format("{:.1f}%", 100 * row.seconds / step_seconds), FormatSeconds(row.seconds),
        std::llround(row.calls), rate(row.roofline_seconds, 0.01, "%"), rate(row.flops, 1e9),
        rate(row.bytes, 1e9), row.operands.empty() ? row.name : row.name + " " + row.operands);
  }
  return text;
}

Json ListOf(std::span<const ProfileRow> rows, double step_seconds) {
  Json list = Json::array();
  for (const ProfileRow& row : rows) {
    list.push_back(
        {{"name", row.name},
         {"operands", row.operands},
         {"calls", std::llround(row.calls)},
         {"seconds", row.seconds},
         {"share", row.seconds / step_seconds},
         {"flops", row.flops},
         {"bytes", row.bytes},
         {"roofline_share", HasRoofline(row) ? Json(row.roofline_seconds / row.seconds) : Json()}});
  }
  return list;
}

}  // namespace

std::string ProfileText(const Profile& profile) {
  constexpr size_t kMostKernels = 25;
  const std::span slowest(profile.kernels.data(), std::min(kMostKernels, profile.kernels.size()));
  return fmt::format("\nThe first rank's step, timed piece by piece: {}\n{}\n{}",
                     FormatSeconds(profile.step_seconds),
                     TableOf(profile.operators, profile.step_seconds, "operator"),
                     TableOf(slowest, profile.step_seconds, "the slowest kernels"));
}

Json ProfileJson(const Profile& profile) {
  return {{"step_seconds", profile.step_seconds},
          {"operators", ListOf(profile.operators, profile.step_seconds)},
          {"kernels", ListOf(profile.kernels, profile.step_seconds)}};
}

}  // namespace partita
