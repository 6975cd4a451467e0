#pragma once

#include <cstdint>
#include <vector>

#include "cost_model/device_manager.h"
#include "graph/layout.h"
#include "program/lower/program_builder.h"

namespace partita {

// A tensor's passage from one stage to another. Each rank that receives gets exactly its shard,
// from those that hold its parts, so the tensor reshards on the way.
struct Passage {
  struct End {
    const Stage& stage;
    Layout layout;  // Not partial.
  };

  FactoredType type;
  int64_t rows = 0;
  End from;
  End to;
  int ranks = 0;  // Of the job.
};

// What a member sends, packed for each receiver.
class Departure {
 public:
  Departure(ProgramBuilder& builder, const Passage& passage, int member, BufferId buffer);

  void Start(ProgramBuilder& builder);
  // Until then the buffers stay in use.
  void Finish(ProgramBuilder& builder) const;

 private:
  struct Part {
    TrafficStep send;
    BufferId buffer = kNone;
  };

  int ranks_;
  std::vector<Part> parts_;
  std::vector<int> requests_;
};

// Receives that have been posted.
class Arrival {
 public:
  Arrival(ProgramBuilder& builder, const Passage& passage, int member);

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
