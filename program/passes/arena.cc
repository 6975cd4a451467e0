#include "program/passes/arena.h"

#include <algorithm>
#include <array>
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

// Buffers that are packed among themselves, and then placed as one.
struct Bundle {
  std::vector<Block> blocks;
  std::vector<BufferId> buffers;

  void Add(const Block& block, BufferId buffer) {
    blocks.push_back(block);
    buffers.push_back(buffer);
  }
};

// Whether each micro-batch is done before the next begins, in the segments' own order.
bool IsSequential(const Program& program) {
  return std::ranges::is_sorted(program.schedule, {}, [&](const ScheduleEntry& entry) {
    return std::pair(entry.microbatch, entry.segment);
  });
}

std::vector<ScheduleEntry> EntriesOf(const Program& program, const Passes& passes) {
  std::vector<bool> is_of_passes;
  for (const Segment& segment : program.segments)
    is_of_passes.push_back(passes.contains(PassOf(segment)));
  std::vector<ScheduleEntry> entries;
  for (const ScheduleEntry& entry : program.schedule) {
    if (is_of_passes[entry.segment]) entries.push_back(entry);
  }
  return entries;
}

int SlotsFor(const std::vector<ScheduleEntry>& entries, int microbatches) {
  std::vector<int> first(microbatches, kNone);
  std::vector<int> last(microbatches, kNone);
  for (int e = 0; e < std::ssize(entries); ++e) {
    const int microbatch = entries[e].microbatch;
    if (first[microbatch] == kNone) first[microbatch] = e;
    last[microbatch] = e;
  }
  int slots = 1;
  for (int oldest = 0; oldest < microbatches; ++oldest) {
    while (oldest + slots < microbatches && first[oldest + slots] < last[oldest]) ++slots;
  }
  return slots;
}

// How far a micro-batch's buffers reach into its slot while a segment runs, and afterwards.
struct Height {
  int64_t during = 0;
  int64_t after = 0;
};

// The size of a slot that micro-batches fill from opposite ends, each while the one before it still
// leaves. `heights` is by segment.
int64_t MirroredStride(const std::vector<ScheduleEntry>& entries, int slots,
                       const std::vector<Height>& heights) {
  std::vector<std::array<int64_t, 2>> from_ends(slots);
  int64_t stride = 0;
  for (const auto [segment, microbatch, with_next] : entries) {
    std::array<int64_t, 2>& slot = from_ends[microbatch % slots];
    const int end = microbatch / slots % 2;
    stride = std::max(stride, heights[segment].during + slot[1 - end]);
    slot[end] = heights[segment].after;
  }
  return stride;
}

MemoryKind KindOf(const Program& program, const Buffer& buffer, const Lifetime& life) {
  if (buffer.kind != MemoryKind::kTemporary || life.segments.size() == 1) return buffer.kind;
  if (life.once) return MemoryKind::kWeights;
  return IsRepeated(program.segments[life.segments.back()]) ? MemoryKind::kActivations
                                                            : MemoryKind::kGradients;
}

class ArenaLayout {
 public:
  ArenaLayout(Program& program, const std::vector<Lifetime>& lives, MemorySpace space)
      : program_(program), lives_(lives), space_(space), sequential_(IsSequential(program)) {
    for (const Segment& segment : program.segments) {
      if (segment.phase == Phase::kBegin) loop_first_ += segment.steps.size();
      if (segment.phase != Phase::kUpdate) loop_last_ += segment.steps.size();
      starts_.push_back(starts_.back() + segment.steps.size());
      takes_turns_ |= !sequential_ && segment.piece > 0;
    }
  }

  // Returns the arena's size.
  int64_t Run() {
    for (BufferId b = 0; b < std::ssize(program_.buffers); ++b) {
      Buffer& buffer = program_.buffers[b];
      if (buffer.space != space_) continue;
      if (buffer.persistent) {
        buffer.offset = persistent_bytes_;
        persistent_bytes_ += RoundUp(buffer.bytes, kArenaAlignment);
        persistent_[static_cast<int>(buffer.kind)] += RoundUp(buffer.bytes, kArenaAlignment);
      } else if (buffer.bytes > 0 && lives_[b].used()) {
        buffer.kind = KindOf(program_, buffer, lives_[b]);
        Place(b);
      }
    }
    for (const auto& [passes, region] : regions_) AddRegion(passes, region);
    // Any piece of a backward pass may run while a forward pass's temporary buffers are in use.
    AddAsOne(forward_, loop_first_, loop_last_);
    AddAsOne(staging_, loop_last_ + 1, starts_.back());

    const int64_t packed = PackBlocks(blocks_);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      for (const BufferId b : members_[i])
        program_.buffers[b].offset += persistent_bytes_ + blocks_[i].offset;
    }
    return persistent_bytes_ + packed;
  }

  int64_t persistent_bytes() const { return persistent_bytes_; }

  MemoryByKind CountAtPeak(int64_t arena_bytes) const {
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
    MemoryByKind memory = persistent_;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      if (blocks_[i].first > peak || blocks_[i].last < peak) continue;
      memory[static_cast<int>(program_.buffers[members_[i][0]].kind)] += blocks_[i].bytes;
    }
    memory[static_cast<int>(MemoryKind::kTemporary)] +=
        arena_bytes - std::reduce(memory.begin(), memory.end());
    return memory;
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
    if (takes_turns_ && life.segments.size() == 1 &&
        program_.segments[life.segments[0]].phase == Phase::kForward) {
      return forward_.Add(block, b);
    }
    if (buffer.kind == MemoryKind::kOptimizer) return staging_.Add(block, b);
    blocks_.push_back(block);
    members_.push_back({b});
  }

  void AddAsOne(Bundle& bundle, int first, int last) {
    if (bundle.blocks.empty()) return;
    blocks_.push_back({PackBlocks(bundle.blocks), first, last});
    members_.push_back(bundle.buffers);
    for (size_t i = 0; i < bundle.blocks.size(); ++i)
      program_.buffers[bundle.buffers[i]].offset = bundle.blocks[i].offset;
  }

  std::vector<Height> HeightsOf(const Region& region) const {
    std::vector<Height> heights(program_.segments.size());
    for (const BufferId b : region.buffers) {
      const Lifetime& life = lives_[b];
      const Buffer& buffer = program_.buffers[b];
      const int64_t reach = buffer.offset + RoundUp(buffer.bytes, kArenaAlignment);
      for (int s = life.segments[0]; starts_[s] <= life.last; ++s) {
        if (starts_[s + 1] <= life.first) continue;
        heights[s].during = std::max(heights[s].during, reach);
        if (starts_[s + 1] <= life.last) heights[s].after = std::max(heights[s].after, reach);
      }
    }
    return heights;
  }

  // The steps of the gradients' reduction may span passes, but only those of the last micro-batch.
  bool ServesSeveral(const Region& region, const std::vector<ScheduleEntry>& entries) const {
    std::set<int> microbatches;
    for (const ScheduleEntry& entry : entries) {
      if (region.bytes_of_variant.contains(program_.segments[entry.segment].variant))
        microbatches.insert(entry.microbatch);
      if (microbatches.size() > 1) return true;
    }
    return false;
  }

  void AddRegion(const Passes& passes, const Region& region) {
    const std::vector<ScheduleEntry> entries = EntriesOf(program_, passes);
    int slots = ServesSeveral(region, entries) ? SlotsFor(entries, program_.first_rows.size()) : 1;
    int64_t stride = 0;
    for (const auto& [variant, bytes] : region.bytes_of_variant) stride = std::max(stride, bytes);
    // Lifetimes are exact only for these passes, which a micro-batch meets in their segments'
    // order.
    bool mirrors = takes_turns_ && slots > 1 && std::ranges::all_of(passes, [](const Pass& pass) {
                     return std::get<Phase>(pass) == Phase::kForward ||
                            std::get<Phase>(pass) == Phase::kBackward;
                   });
    if (mirrors) {
      const int64_t wider = MirroredStride(entries, slots - 1, HeightsOf(region));
      mirrors = (slots - 1) * wider < slots * stride;
      if (mirrors) std::tie(slots, stride) = std::pair(slots - 1, wider);
    }
    for (const BufferId b : region.buffers) {
      Buffer& buffer = program_.buffers[b];
      buffer.slots = slots;
      buffer.slot_stride = stride;
      if (mirrors)
        buffer.mirror_shift = stride - 2 * buffer.offset - RoundUp(buffer.bytes, kArenaAlignment);
    }
    blocks_.push_back({slots * stride, loop_first_, loop_last_});
    members_.push_back(region.buffers);
  }

  Program& program_;
  const std::vector<Lifetime>& lives_;
  const MemorySpace space_;
  const bool sequential_;
  bool takes_turns_ = false;
  std::vector<int> starts_ = {0};  // The time of each segment's first step, and then the end.
  int loop_first_ = 0;
  int loop_last_ = -1;
  std::map<Passes, Region> regions_;
  std::vector<Block> blocks_;
  std::vector<std::vector<BufferId>> members_;  // Of each block.
  Bundle forward_;
  // The update's pieces of state from the host, which are too many to pack with the rest.
  Bundle staging_;
  int64_t persistent_bytes_ = 0;
  MemoryByKind persistent_{};
};

}  // namespace

void LayOutArena(Program& program) {
  const std::vector<Lifetime> lives = FindLifetimes(program);
  ArenaLayout device(program, lives, MemorySpace::kDevice);
  program.arena_bytes = device.Run();
  program.scratch_offset = device.persistent_bytes();
  program.memory = device.CountAtPeak(program.arena_bytes);
  if (std::ranges::count(program.buffers, MemorySpace::kHost, &Buffer::space) > 0)
    program.host_bytes = ArenaLayout(program, lives, MemorySpace::kHost).Run();
}

}  // namespace partita
