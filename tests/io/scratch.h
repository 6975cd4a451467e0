#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "graph/error.h"

namespace partita {

// An empty folder that lasts as long as the object does.
class Scratch {
 public:
  Scratch() { PARTITA_CHECK(mkdtemp(folder_.data()) != nullptr); }
  ~Scratch() { std::filesystem::remove_all(folder_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::string& folder() const { return folder_; }
  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  // Returns the file's path.
  std::string Write(const std::string& name, std::string_view bytes) const {
    std::ofstream(Path(name), std::ios::binary) << bytes;
    return Path(name);
  }

 private:
  std::string folder_ = testing::TempDir() + "scratchXXXXXX";
};

// Matches a function that throws an InputError whose message has all these parts.
template <typename... Parts>
auto IsRefusedWith(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(
      testing::AllOf(testing::HasSubstr(std::string(parts))...));
}

}  // namespace partita
