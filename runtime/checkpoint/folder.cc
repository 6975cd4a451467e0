#include "runtime/checkpoint/folder.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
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
constexpr std::string_view kLockName = "lock";

std::optional<int64_t> StepNamed(const std::string& name) {
  int64_t step = 0;
  const bool is_step = absl::SimpleAtoi(absl::StripPrefix(name, kStepPrefix), &step) &&
                       name == CheckpointPath("", step);
  return is_step ? std::optional(step) : std::nullopt;
}

// Random, since the ranks of a killed job may still be writing to theirs.
std::string DraftPath(const std::string& folder) {
  return fmt::format("{}/{}{:08x}", folder, kDraftPrefix, std::random_device()());
}

}  // namespace

std::string CheckpointPath(const std::string& folder, int64_t step) {
  return fs::path(folder) / fmt::format("{}{:08}", kStepPrefix, step);
}

bool IsCheckpointName(const std::string& name) {
  return name == kLockName || name.starts_with(kDraftPrefix) || StepNamed(name);
}

CheckpointFolder::CheckpointFolder(std::string path) : path_(std::move(path)), folder_(path_) {
  const fs::path lock = fs::path(path_) / kLockName;
  lock_stays_ = access(lock.c_str(), F_OK) == 0;
  lock_ = open(lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) {
    throw InputError("{}: cannot hold checkpoints ({}); name a folder that you can write to", path_,
                     std::generic_category().message(errno));
  }
  // The kernel ends the lock with its process, so a killed job leaves none behind.
  int cause = flock(lock_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  // A job that was just ending has removed the file, and others would lock a new one.
  if (struct stat status{}; cause == 0 && fstat(lock_, &status) == 0 && status.st_nlink == 0)
    cause = EWOULDBLOCK;
  if (cause != 0) {
    close(lock_);
    if (cause == EWOULDBLOCK)
      throw InputError("{}: another job is writing checkpoints there; name another folder", path_);
    if (!lock_stays_) unlink(lock.c_str());
    throw InputError("{}: cannot be locked ({}); name a folder on a file system with flock", path_,
                     std::generic_category().message(cause));
  }
  RemoveDrafts();
}

CheckpointFolder::~CheckpointFolder() {
  if (!lock_stays_) unlink((fs::path(path_) / kLockName).c_str());
  close(lock_);
}

std::vector<int64_t> CheckpointSteps(const std::string& folder) {
  std::vector<int64_t> steps;
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) return steps;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (const std::optional<int64_t> step = StepNamed(entry.filename())) steps.push_back(*step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

std::vector<int64_t> CheckpointFolder::Steps() const { return CheckpointSteps(path_); }

std::string CheckpointFolder::NewDraft() const {
  std::string draft = DraftPath(path_);
  fs::create_directory(draft);
  return draft;
}

void CheckpointFolder::Publish(const std::string& draft, int64_t step) const {
  RenameDurably(draft, CheckpointPath(path_, step));
  lock_stays_ = true;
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
