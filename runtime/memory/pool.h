#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/backend.h"

namespace partita {

struct PoolUsage {
  int64_t reserve_bytes = 0;
  int64_t free_bytes = 0;
  int64_t largest_hole_bytes = 0;
  int64_t compactions = 0;  // So far.
};

// A pool has no room. Nothing in it has been lost.
class OutOfMemory : public std::runtime_error {
 public:
  OutOfMemory(const std::string& message, int64_t asked_bytes, const PoolUsage& usage)
      : std::runtime_error(message), asked_bytes_(asked_bytes), usage_(usage) {}

  int64_t asked_bytes() const { return asked_bytes_; }
  const PoolUsage& usage() const { return usage_; }

 private:
  int64_t asked_bytes_;
  PoolUsage usage_;
};

// Hands out blocks of one reserve of a device's memory, by best fit. A freed block may be reused at
// once, since all work on it takes its turn in the device's one queue. For one thread at a time.
class Pool {
  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
    bool is_hole = false;
    int pins = 0;
  };
  using Place = std::list<Extent>::iterator;

 public:
  // Sizes are rounded up to this.
  static constexpr int64_t kAlignment = 256;

  // Owns its bytes, and must end before the pool does.
  class Block {
   public:
    Block() = default;
    Block(Block&& other) noexcept
        : pool_(std::exchange(other.pool_, nullptr)), place_(other.place_) {}
    Block& operator=(Block other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(place_, other.place_);
      return *this;
    }
    ~Block() {
      if (pool_ != nullptr) pool_->Free(place_);
    }

    // Unless the block is pinned, this holds only until the pool's next call.
    std::byte* address() const { return pool_->memory_.get() + place_->offset; }
    void Pin() { ++place_->pins; }
    void Unpin() { --place_->pins; }

   private:
    friend Pool;
    Block(Pool* pool, Place place) : pool_(pool), place_(place) {}

    Pool* pool_ = nullptr;
    Place place_;
  };

  // The reserve is taken from the back end, which must outlive the pool, with the first block.
  // `name` is the device's, for messages.
  Pool(Backend& backend, std::string name, int64_t reserve_bytes);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // If no hole fits but the free bytes would, it compacts first. Throws OutOfMemory.
  Block Allocate(int64_t bytes);

  // Waits for the device, and moves the blocks that are not pinned towards the reserve's start.
  void Compact();
  void set_defragments(bool defragments) { defragments_ = defragments; }
  // Moves the live blocks into a new reserve. Throws InputError if any is pinned, and OutOfMemory
  // if they would not fit.
  void SetReserve(int64_t bytes);

  PoolUsage usage() const;

 private:
  void Free(Place place);
  void Move(int64_t from, int64_t to, int64_t bytes);
  void RebuildHoles();
  bool HasPins() const;
  [[noreturn]] void Refuse(int64_t asked_bytes) const;

  Backend& backend_;
  const std::string name_;
  int64_t reserve_bytes_ = 0;
  int64_t used_bytes_ = 0;
  int64_t compactions_ = 0;
  bool defragments_ = true;
  DeviceMemory memory_;
  DeviceMemory staging_;       // A block may overlap its new place, so it goes through this.
  std::list<Extent> extents_;  // They tile the reserve in order, and no two holes touch.
  std::map<std::pair<int64_t, int64_t>, Place> holes_;  // By size, then offset.
};

}  // namespace partita
