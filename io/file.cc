#include "io/file.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "graph/error.h"
#include "io/rename.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

std::string LastError() { return std::generic_category().message(errno); }

[[noreturn]] void FailWrite(const std::string& path) {
  throw std::system_error(errno, std::generic_category(), path + ": writing failed");
}

[[noreturn]] void RefuseWrite(const std::string& path) {
  throw InputError("{}: cannot be written ({}); name a file in a folder that you can write to",
                   path, LastError());
}

bool IsDeviceOrPipe(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) {
    throw InputError("{}: cannot be read ({}); check the path", path_, LastError());
  }
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    throw InputError("{}: is {}; name a regular file", path_,
                     S_ISDIR(status.st_mode) ? "a folder" : "a device or a pipe");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::ReadAt(int64_t offset, void* target, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(target) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("{}: cannot be read ({})", path_, LastError());
    if (count == 0) {
      throw InputError("{}: is cut short before byte {}; copy it again", path_, offset + bytes);
    }
    done += count;
  }
}

std::string ReadTextFile(const std::string& path, int64_t limit) {
  const InputFile file(path);
  if (file.size() > limit) {
    throw InputError("{}: is too large, at {} bytes where the limit is {}; is it the right file?",
                     path, file.size(), limit);
  }
  std::string text(file.size(), '\0');
  file.ReadAt(0, text.data(), file.size());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) throw InputError("the path to write to is empty; name a file");
  if (IsDeviceOrPipe(path_)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor_ < 0) RefuseWrite(path_);
    return;
  }
  std::error_code error;
  if (fs::is_directory(path_, error) || path_.ends_with('/')) {
    throw InputError("{}: cannot be written, as it names a folder; name a file", path_);
  }
  const fs::path target = fs::weakly_canonical(fs::absolute(path_), error);
  errno = error.value();
  if (error) RefuseWrite(path_);
  target_ = target;
  // Random, since ranks on several machines may share the folder and their process ids.
  temporary_ = target.parent_path() / fmt::format(".{:.200}.{:08x}.tmp", target.filename().string(),
                                                  std::random_device()());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) RefuseWrite(path_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::Write(const void* source, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = write(descriptor_, static_cast<const char*>(source) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) FailWrite(path_);
    done += count;
  }
  position_ += bytes;
}

void AtomicFile::Seek(int64_t offset) {
  if (offset != position_ && lseek(descriptor_, offset, SEEK_SET) < 0) FailWrite(path_);
  position_ = offset;
}

void AtomicFile::Commit() {
  PARTITA_CHECK(descriptor_ >= 0);
  if (!temporary_.empty() && fsync(descriptor_) != 0) FailWrite(path_);
  if (close(std::exchange(descriptor_, -1)) != 0) FailWrite(path_);
  if (temporary_.empty()) return;
  RenameDurably(temporary_, target_);
  temporary_.clear();
}

void WriteFileAtomically(const std::string& path, std::string_view text) {
  AtomicFile file(path);
  file.Write(text);
  file.Commit();
}

void RequireWritable(const std::string& path) {
  // Opening a pipe and closing it again would end its reader.
  if (!IsDeviceOrPipe(path)) {
    const AtomicFile trial(path);
  } else if (access(path.c_str(), W_OK) != 0) {
    RefuseWrite(path);
  }
}

bool HasExtension(std::string_view path, std::string_view extension) {
  if (path.size() < extension.size()) return false;
  const std::string ending(path.substr(path.size() - extension.size()));
  return strcasecmp(ending.c_str(), std::string(extension).c_str()) == 0;
}

std::string PathBeside(const std::string& source, const std::string& name) {
  const fs::path relative = fs::path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      name.find('\0') != std::string::npos) {
    throw InputError("{}: names the file {:?}, which is not inside its folder; move the file there",
                     source, name);
  }
  return fs::path(source).parent_path() / relative;
}

}  // namespace partita
