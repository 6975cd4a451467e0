#include "runtime/memory/pool.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "runtime/memory/copy.h"

namespace partita {
namespace {

constexpr int64_t kStagingBytes = 4 << 20;

}  // namespace

Pool::Pool(Backend& backend, std::string name, int64_t reserve_bytes)
    : backend_(backend), name_(std::move(name)) {
  SetReserve(reserve_bytes);
}

Pool::Block Pool::Allocate(int64_t bytes) {
  PARTITA_CHECK(bytes >= 0);
  if (bytes > reserve_bytes_) Refuse(bytes);
  const int64_t size = RoundUp(std::max<int64_t>(bytes, 1), kAlignment);
  auto best = holes_.lower_bound({size, 0});
  if (best == holes_.end() && defragments_ && size <= reserve_bytes_ - used_bytes_) {
    Compact();
    best = holes_.lower_bound({size, 0});
  }
  if (best == holes_.end()) Refuse(bytes);
  if (!memory_) {
    staging_ = backend_.Allocate(kStagingBytes);
    memory_ = backend_.Allocate(reserve_bytes_);
  }

  const Place hole = best->second;
  const Place place = extents_.insert(hole, {hole->offset, size});
  used_bytes_ += size;
  auto entry = holes_.extract(best);
  hole->offset += size;
  hole->bytes -= size;
  if (hole->bytes == 0) {
    extents_.erase(hole);
  } else {
    entry.key() = {hole->bytes, hole->offset};
    holes_.insert(std::move(entry));
  }
  return {this, place};
}

void Pool::Free(Place place) {
  used_bytes_ -= place->bytes;
  place->is_hole = true;
  const auto absorb = [&](Place neighbour) {
    if (!neighbour->is_hole) return;
    holes_.erase({neighbour->bytes, neighbour->offset});
    place->offset = std::min(place->offset, neighbour->offset);
    place->bytes += neighbour->bytes;
    extents_.erase(neighbour);
  };
  if (place != extents_.begin()) absorb(std::prev(place));
  if (std::next(place) != extents_.end()) absorb(std::next(place));
  holes_.emplace(std::pair(place->bytes, place->offset), place);
}

void Pool::Compact() {
  backend_.Synchronize();
  std::vector<Extent> gaps;  // What is left before the pinned blocks, for later ones to fill.
  int64_t end = 0;
  for (Extent& block : extents_) {
    if (block.is_hole) continue;
    if (block.pins > 0) {
      if (end < block.offset) gaps.push_back({end, block.offset - end});
      end = block.offset + block.bytes;
      continue;
    }
    const auto gap =
        std::ranges::find_if(gaps, [&](const Extent& each) { return each.bytes >= block.bytes; });
    int64_t& next = gap != gaps.end() ? gap->offset : end;
    Move(block.offset, next, block.bytes);
    block.offset = std::exchange(next, next + block.bytes);
    if (gap != gaps.end()) gap->bytes -= block.bytes;
  }
  RebuildHoles();
  ++compactions_;
}

// Blocks only move down, so each part is read before an earlier part's copy can reach it.
void Pool::Move(int64_t from, int64_t to, int64_t bytes) {
  if (from == to) return;
  std::byte* const start = memory_.get();
  if (to + bytes <= from) return CopyOnDevice(backend_, {start + from}, {start + to}, bytes);
  for (int64_t done = 0; done < bytes; done += kStagingBytes) {
    const int64_t part = std::min(kStagingBytes, bytes - done);
    CopyOnDevice(backend_, {start + from + done}, {staging_.get()}, part);
    CopyOnDevice(backend_, {staging_.get()}, {start + to + done}, part);
  }
}

void Pool::SetReserve(int64_t bytes) {
  if (bytes < 0) throw InputError("{}: a reserve cannot have {} bytes", name_, bytes);
  bytes -= bytes % kAlignment;
  if (HasPins()) throw InputError("{}: its reserve cannot change while a tensor is pinned", name_);
  if (bytes < used_bytes_) {
    throw OutOfMemory(fmt::format("{}: its tensors take {} bytes, so a reserve of {} is too small",
                                  name_, used_bytes_, bytes),
                      used_bytes_, usage());
  }
  // The blocks wait on the host, as the device may have no room for both reserves.
  if (used_bytes_ > 0) Compact();
  std::vector<std::byte> live(used_bytes_);
  if (memory_) backend_.Download(memory_.get(), live.data(), used_bytes_);
  const auto take = [&](int64_t reserve) {
    memory_ = backend_.Allocate(reserve);
    backend_.Upload(live.data(), memory_.get(), used_bytes_);
  };
  if (memory_) backend_.Synchronize();
  memory_.reset();
  try {
    if (used_bytes_ > 0) take(bytes);
  } catch (const std::runtime_error&) {
    take(reserve_bytes_);
    throw;
  }
  reserve_bytes_ = bytes;
  RebuildHoles();
}

void Pool::RebuildHoles() {
  holes_.clear();
  std::erase_if(extents_, [](const Extent& extent) { return extent.is_hole; });
  extents_.sort([](const Extent& a, const Extent& b) { return a.offset < b.offset; });
  int64_t end = 0;
  for (Place next = extents_.begin();; ++next) {
    const int64_t limit = next == extents_.end() ? reserve_bytes_ : next->offset;
    if (end < limit)
      holes_[{limit - end, end}] = extents_.insert(next, {end, limit - end, /*is_hole=*/true});
    if (next == extents_.end()) return;
    end = next->offset + next->bytes;
  }
}

bool Pool::HasPins() const {
  return std::ranges::any_of(
      extents_, [](const Extent& extent) { return !extent.is_hole && extent.pins > 0; });
}

PoolUsage Pool::usage() const {
  return {reserve_bytes_, reserve_bytes_ - used_bytes_,
          holes_.empty() ? 0 : holes_.rbegin()->first.first, compactions_};
}

void Pool::Refuse(int64_t asked_bytes) const {
  const PoolUsage now = usage();
  const char* remedy = asked_bytes > now.free_bytes || now.free_bytes == 0
                           ? "free some tensors, or raise the reserve"
                       : defragments_ ? "release pinned tensors, which keep the holes apart"
                                      : "switch defragmentation on";
  throw OutOfMemory(fmt::format("{} is out of memory: {} bytes were asked for, {} of {} are free, "
                                "and the largest hole has {}; {}",
                                name_, asked_bytes, now.free_bytes, now.reserve_bytes,
                                now.largest_hole_bytes, remedy),
                    asked_bytes, now);
}

}  // namespace partita
