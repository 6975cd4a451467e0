#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

namespace partita::cuda {

// What has been made, and said, for one GPU's library calls. Layers of one shape share an
// algorithm through it, so it is chosen and compiled once.
class LibraryCache {
 public:
  // `make` returns a shared_ptr<T>. Keys must differ where types do.
  template <typename T, typename Maker>
  std::shared_ptr<const T> Share(const std::string& key, const Maker& make) {
    std::shared_ptr<const void>& known = made_[key];
    if (!known) known = make();
    return std::static_pointer_cast<const T>(known);
  }

  // Writes a warning to standard error, unless it has done so already.
  void Warn(const std::string& warning);

 private:
  std::map<std::string, std::shared_ptr<const void>> made_;
  std::set<std::string> warnings_;
};

}  // namespace partita::cuda
