#pragma once

// What the two passes that use the host share.

#include <cstdint>
#include <map>
#include <span>

#include "program/program.h"

namespace partita {

// A copy of a whole buffer on the device, with its places in a segment. A place is the index of the
// step that follows it.
struct PlacedCopy {
  bool to_host = false;
  BufferId device = kNone;
  BufferId host = kNone;
  int64_t host_offset = 0;
  int start = 0;
  int wait = 0;
  int32_t op = kNone;
};

// Gives each copy a step that starts it and one that waits. Those of one direction that start at
// one place keep their order. Nothing goes inside a launch or an exchange's rounds: a copy to the
// host comes after those, and a copy from it before.
void InsertCopies(std::span<const PlacedCopy> copies, Segment& segment, Program& program);

BufferId AddBuffer(const Buffer& buffer, Program& program);

void RenameBuffers(const std::map<BufferId, BufferId>& names, Segment& segment);

}  // namespace partita
