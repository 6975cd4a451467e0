#pragma once

#include <string>
#include <vector>

namespace partita {

// A folder to write to. If it had to be made and is still empty in the end, it is removed again, so
// a run that is refused leaves nothing behind.
class OutputFolder {
 public:
  // Throws InputError.
  explicit OutputFolder(const std::string& path);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

 private:
  void RemoveIfEmpty() const;

  std::vector<std::string> made_;  // Innermost first.
};

}  // namespace partita
