#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace partita {

// UTF-8's, which some editors put at the start of a text.
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// A regular file, open for reading. Any number of threads may read at once.
class InputFile {
 public:
  // Throws InputError if `path` is missing, unreadable, a folder or a pipe.
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // Throws InputError if the file ends first.
  void ReadAt(int64_t offset, void* target, int64_t bytes) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

// The whole file, less any UTF-8 byte order mark. Throws InputError if it is over `limit` bytes.
std::string ReadTextFile(const std::string& path, int64_t limit);

// Writes beside `path` and replaces it only on Commit, so that readers, and a crash, find the old
// file or the new one. A device or a pipe cannot be replaced, and is written directly.
class AtomicFile {
 public:
  // Throws InputError if `path` cannot be written. Later failures throw std::system_error.
  explicit AtomicFile(std::string path);
  // Discards what has not been committed.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  // Unbuffered, so write large pieces.
  void Write(const void* source, int64_t bytes);
  void Write(std::string_view text) { Write(text.data(), text.size()); }
  void Seek(int64_t offset);
  void Commit();

 private:
  std::string path_;
  std::string target_;     // `path_` with links followed.
  std::string temporary_;  // Empty when there is none.
  int descriptor_ = -1;
  int64_t position_ = 0;
};

void WriteFileAtomically(const std::string& path, std::string_view text);

// Throws the InputError that writing `path` would, and changes nothing.
void RequireWritable(const std::string& path);

// Whether `path` ends in `extension`, such as ".onnx", in any letter case.
bool HasExtension(std::string_view path, std::string_view extension);

// The path of a file that the file `source` names, relative to its own folder. Throws InputError
// if `name` leads out of that folder. Links are allowed, as Hugging Face's cache is made of them.
std::string PathBeside(const std::string& source, const std::string& name);

}  // namespace partita
