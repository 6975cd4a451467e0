#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "io/stored_array.h"

namespace partita {

// ReadShard that keeps its files open, so that it reads the same values after a save has replaced
// one. Any number of threads may read at once.
class ArrayReader {
 public:
  Array Read(const StoredArray& stored, const Shard& shard);

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const InputFile>> files_;
};

}  // namespace partita
