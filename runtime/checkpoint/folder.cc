#include "runtime/checkpoint/folder.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>
#include <ranges>
#include <system_error>
#include <utility>

#include "graph/error.h"
#include "io/rename.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kDraftPrefix = ".draft-";

// Random, since the ranks of a killed job may still be writing to theirs.
std::string DraftPath(const std::string& folder) {
  return fmt::format("{}/{}{:08x}", folder, kDraftPrefix, std::random_device()());
}

}  // namespace

std::string CheckpointPath(const std::string& folder, int64_t step) {
  return fs::path(folder) / fmt::format("{}{:08}", kStepPrefix, step);
}

CheckpointFolder::CheckpointFolder(std::string path) : path_(std::move(path)) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (!error) lock_ = open((path_ + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) {
    throw InputError("{}: cannot hold checkpoints ({}); name a folder that you can write to", path_,
                     error ? error.message() : std::generic_category().message(errno));
  }
  // The kernel ends the lock with its process, so a killed job leaves none behind.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0) {
    const int cause = errno;
    close(lock_);
    if (cause == EWOULDBLOCK)
      throw InputError("{}: another job is writing checkpoints there; name another folder", path_);
    throw InputError("{}: cannot be locked ({}); name a folder on a file system with flock", path_,
                     std::generic_category().message(cause));
  }
  RemoveDrafts();
}

CheckpointFolder::~CheckpointFolder() { close(lock_); }

std::vector<int64_t> CheckpointFolder::Steps() const {
  std::vector<int64_t> steps;
  for (const fs::path& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.filename();
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(name, kStepPrefix), &step) &&
        entry == CheckpointPath(path_, step)) {
      steps.push_back(step);
    }
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

std::string CheckpointFolder::NewDraft() const {
  std::string draft = DraftPath(path_);
  fs::create_directory(draft);
  return draft;
}

void CheckpointFolder::Publish(const std::string& draft, int64_t step) const {
  RenameDurably(draft, CheckpointPath(path_, step));
}

// A draft that cannot be removed now does no harm, and the next call tries again.
void CheckpointFolder::RemoveDrafts() const {
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(path_, ignored)) {
    if (entry.filename().string().starts_with(kDraftPrefix)) fs::remove_all(entry, ignored);
  }
}

void CheckpointFolder::KeepNewest(int count) const {
  for (const int64_t step : Steps() | std::views::drop(count))
    RenameDurably(CheckpointPath(path_, step), DraftPath(path_));
  RemoveDrafts();
}

std::string CheckpointFolder::SetAside(int64_t step) const {
  std::string aside = CheckpointPath(path_, step) + ".damaged";
  while (fs::exists(aside)) aside += "+";
  RenameDurably(CheckpointPath(path_, step), aside);
  return aside;
}

}  // namespace partita
