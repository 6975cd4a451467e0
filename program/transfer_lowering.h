#pragma once

#include <cstdint>
#include <vector>

#include "cost_model/device_manager.h"
#include "graph/layout.h"
#include "program/program_builder.h"

namespace partita {

// A tensor's passage from one stage to another. Each rank that receives gets exactly its shard,
// from those that hold its parts, so the tensor reshards on the way.
struct Transfer {
  struct End {
    const Stage& stage;
    Layout layout;  // Not partial.
  };

  FactoredType type;
  int64_t rows = 0;
  End from;
  End to;
  int64_t channel = 1;
};

// Returns the requests, until whose waits the buffers stay in use.
std::vector<int> EmitSends(ProgramBuilder& builder, const Transfer& transfer, int member,
                           BufferId buffer);

// Receives that have been posted.
class Arrival {
 public:
  Arrival(ProgramBuilder& builder, const Transfer& transfer, int member);

  // Waits, and returns the buffer with this member's shard.
  BufferId Finish(ProgramBuilder& builder) const;

 private:
  struct Part {
    Shard shard;
    BufferId buffer = kNone;
    int request = 0;
  };

  DType dtype_;
  Shard shard_;
  std::vector<Part> parts_;
};

}  // namespace partita
