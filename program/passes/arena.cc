#include "program/passes/arena.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "graph/arithmetic.h"
#include "program/passes/lifetimes.h"
#include "program/passes/packing.h"

namespace partita {
namespace {

// The passes that use a buffer, whichever variant they are of.
using Pass = std::tuple<int, Phase, int>;
using Passes = std::set<Pass>;

Pass PassOf(const Segment& segment) { return {segment.chunk, segment.phase, segment.peer_chunk}; }

// Buffers that the same passes use. Each micro-batch in flight has a slot with all of them.
struct Region {
  std::map<int, int64_t> bytes_of_variant;
  std::vector<BufferId> buffers;
};

// Whether each micro-batch is done before the next begins, in the segments' own order.
bool IsSequential(const Program& program) {
  return std::ranges::is_sorted(program.schedule, {}, [&](const ScheduleEntry& entry) {
    return std::pair(entry.microbatch, entry.segment);
  });
}

int SlotsFor(const Program& program, const Passes& passes) {
  const int microbatches = program.first_rows.size();
  std::vector<int> first(microbatches, kNone);
  std::vector<int> last(microbatches, kNone);
  for (int e = 0; e < std::ssize(program.schedule); ++e) {
    const int microbatch = program.schedule[e].microbatch;
    if (!passes.contains(PassOf(program.segments[program.schedule[e].segment]))) continue;
    if (first[microbatch] == kNone) first[microbatch] = e;
    last[microbatch] = e;
  }
  int slots = 1;
  for (int oldest = 0; oldest < microbatches; ++oldest) {
    while (oldest + slots < microbatches && first[oldest + slots] < last[oldest]) ++slots;
  }
  return slots;
}

MemoryKind KindOf(const Program& program, const Buffer& buffer, const Lifetime& life) {
  if (buffer.kind != MemoryKind::kTemporary || life.segments.size() == 1) return buffer.kind;
  if (life.once) return MemoryKind::kWeights;
  return IsRepeated(program.segments[life.segments.back()]) ? MemoryKind::kActivations
                                                            : MemoryKind::kGradients;
}

class ArenaLayout {
 public:
  explicit ArenaLayout(Program& program)
      : program_(program), lives_(FindLifetimes(program)), sequential_(IsSequential(program)) {
    for (const Segment& segment : program.segments) {
      if (segment.phase == Phase::kBegin) loop_first_ += segment.steps.size();
      if (segment.phase != Phase::kUpdate) loop_last_ += segment.steps.size();
    }
  }

  void Run() {
    int64_t persistent = 0;
    for (BufferId b = 0; b < std::ssize(program_.buffers); ++b) {
      Buffer& buffer = program_.buffers[b];
      if (buffer.persistent) {
        buffer.offset =
            std::exchange(persistent, persistent + RoundUp(buffer.bytes, kArenaAlignment));
        program_.memory[static_cast<int>(buffer.kind)] += RoundUp(buffer.bytes, kArenaAlignment);
      } else if (buffer.bytes > 0 && lives_[b].used()) {
        buffer.kind = KindOf(program_, buffer, lives_[b]);
        Place(b);
      }
    }
    for (const auto& [passes, region] : regions_) AddRegion(passes, region);

    program_.scratch_offset = persistent;
    program_.arena_bytes = persistent + PackBlocks(blocks_);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      for (const BufferId b : members_[i])
        program_.buffers[b].offset += persistent + blocks_[i].offset;
    }
    CountAtPeak();
  }

 private:
  void Place(BufferId b) {
    Buffer& buffer = program_.buffers[b];
    const Lifetime& life = lives_[b];
    Block block{RoundUp(buffer.bytes, kArenaAlignment), life.first, life.last};
    if (!sequential_ && life.segments.size() > 1) {
      if (buffer.kind == MemoryKind::kActivations) {
        Passes passes;
        for (const int s : life.segments) passes.insert(PassOf(program_.segments[s]));
        Region& region = regions_[passes];
        int64_t& filled = region.bytes_of_variant[program_.segments[life.segments[0]].variant];
        buffer.offset = std::exchange(filled, filled + block.bytes);
        region.buffers.push_back(b);
        return;
      }
      // Any other segment may run while it waits for the update.
      block.first = std::min(block.first, loop_first_);
      block.last = std::max(block.last, loop_last_);
    }
    blocks_.push_back(block);
    members_.push_back({b});
  }

  void AddRegion(const Passes& passes, const Region& region) {
    const int slots = SlotsFor(program_, passes);
    int64_t stride = 0;
    for (const auto& [variant, bytes] : region.bytes_of_variant) stride = std::max(stride, bytes);
    for (const BufferId b : region.buffers) {
      program_.buffers[b].slots = slots;
      program_.buffers[b].slot_stride = stride;
    }
    blocks_.push_back({slots * stride, loop_first_, loop_last_});
    members_.push_back(region.buffers);
  }

  void CountAtPeak() {
    std::map<int, int64_t> changes;
    for (const Block& block : blocks_) {
      changes[block.first] += block.bytes;
      changes[block.last + 1] -= block.bytes;
    }
    int64_t live = 0, most = 0;
    int peak = 0;
    for (const auto& [time, change] : changes) {
      live += change;
      if (live > most) std::tie(most, peak) = std::tie(live, time);
    }
    MemoryByKind& memory = program_.memory;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      if (blocks_[i].first > peak || blocks_[i].last < peak) continue;
      memory[static_cast<int>(program_.buffers[members_[i][0]].kind)] += blocks_[i].bytes;
    }
    memory[static_cast<int>(MemoryKind::kTemporary)] +=
        program_.arena_bytes - std::reduce(memory.begin(), memory.end());
  }

  Program& program_;
  const std::vector<Lifetime> lives_;
  const bool sequential_;
  int loop_first_ = 0;
  int loop_last_ = -1;
  std::map<Passes, Region> regions_;
  std::vector<Block> blocks_;
  std::vector<std::vector<BufferId>> members_;  // Of each block.
};

}  // namespace

void LayOutArena(Program& program) { ArenaLayout(program).Run(); }

}  // namespace partita
