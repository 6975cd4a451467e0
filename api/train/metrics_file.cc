#include "api/train/metrics_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "io/file.h"

namespace partita {
namespace {

constexpr std::string_view kLineStart = R"({"step": )";

std::string JsonNumber(double value) {
  return std::isfinite(value) ? fmt::to_string(value) : "null";
}

// A killed run may have logged steps after its last checkpoint, and half a line.
int64_t BytesUpTo(int64_t last_step, const std::string& path) {
  std::ifstream file(path);
  int64_t bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += line.size() + 1) {
    const std::string_view rest = absl::StripPrefix(line, kLineStart);
    int64_t step = 0;
    if (!absl::SimpleAtoi(rest.substr(0, rest.find(',')), &step) || step > last_step) break;
  }
  return bytes;
}

}  // namespace

// It is written in place, so one that exists needs no folder that takes new files.
void MetricsFile::RequireWritable(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return partita::RequireWritable(path);
  if (access(path.c_str(), W_OK) != 0)
    throw InputError("`metrics`: cannot write {}: {}", path, std::strerror(errno));
}

MetricsFile::MetricsFile(std::string path, int64_t steps_done)
    : path_(std::move(path)), file_(path_, std::ios::app) {
  if (!file_) throw InputError("`metrics`: cannot write {}: {}", path_, std::strerror(errno));
  if (std::filesystem::is_regular_file(path_))
    std::filesystem::resize_file(path_, BytesUpTo(steps_done, path_));
}

void MetricsFile::Add(int64_t step, const Figures& figures) {
  std::string line = fmt::format("{}{}", kLineStart, step);
  for (const auto& [name, value] : figures)
    line += fmt::format(R"(, "{}": {})", name, JsonNumber(value));
  file_ << line + "}" << std::endl;
  if (!file_) throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
}

}  // namespace partita
