#include "api/train/event_file.h"

#include <absl/crc/crc32c.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "proto/tensorboard.pb.h"
#include "runtime/machine.h"

namespace partita {
namespace {

double Now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

tensorboard::Event EventAt(int64_t step) {
  tensorboard::Event event;
  event.set_wall_time(Now());
  event.set_step(step);
  return event;
}

template <typename T>
std::string RawBytes(T number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(number);
  return {bytes.begin(), bytes.end()};
}

// TFRecord's masked checksum follows each of a record's two parts.
std::string WithChecksum(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes + RawBytes(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

}  // namespace

// Readers order the files by name, and Weights & Biases follows only those that name its host.
std::string EventFile::NewPathIn(const std::string& folder) {
  return std::filesystem::path(folder) / fmt::format("events.out.tfevents.{}.{}.{}",
                                                     static_cast<int64_t>(Now()), HostName(),
                                                     getpid());
}

EventFile::EventFile(std::string path, int64_t first_step)
    : path_(std::move(path)), file_(path_, std::ios::binary | std::ios::app) {
  if (!file_) throw InputError("`tensorboard`: cannot write {}: {}", path_, std::strerror(errno));
  tensorboard::Event version = EventAt(0);
  version.set_file_version("brain.Event:2");
  WriteRecord(version.SerializeAsString());
  tensorboard::Event start = EventAt(first_step);
  start.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  WriteRecord(start.SerializeAsString());
}

void EventFile::Add(int64_t step, const Figures& figures) {
  tensorboard::Event event = EventAt(step);
  for (const auto& [name, value] : figures) {
    tensorboard::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(name);
    scalar.set_value(static_cast<float>(value));
  }
  WriteRecord(event.SerializeAsString());
}

void EventFile::WriteRecord(const std::string& event) {
  file_ << WithChecksum(RawBytes<uint64_t>(event.size())) << WithChecksum(event) << std::flush;
  if (!file_) throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
}

}  // namespace partita
