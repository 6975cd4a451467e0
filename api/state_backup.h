#pragma once

#include <memory>
#include <vector>

#include "api/session.h"

namespace partita {

// A copy, on the device, of what a forward pass changes by itself, as BatchNorm's statistics. The
// session must outlive it. It involves no other rank.
class StateBackup {
 public:
  explicit StateBackup(Session& session);

  void Take();
  void PutBack();

 private:
  struct Entry {
    void* state = nullptr;
    DeviceMemory spare;
    std::unique_ptr<Kernel> copy;
  };

  std::vector<Entry> entries_;
};

}  // namespace partita
