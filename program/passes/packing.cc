#include "program/passes/packing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>

namespace partita {
namespace {

// Packing by size is tighter, but slower. Many blocks get it only if the gaps are worth it.
constexpr size_t kFewBlocks = 4000;
constexpr size_t kMostPackedBySize = 64'000;
constexpr double kToleratedWaste = 1.02;
constexpr size_t kBlocksInPeriod = 1000;

template <typename Key>
std::vector<size_t> Ordered(const std::vector<Block>& blocks, const Key& key) {
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t b) { return key(blocks[b]); });
  return order;
}

// A best-fit heap that grows at its end.
class Heap {
 public:
  int64_t size() const { return size_; }

  int64_t Take(int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best != by_size_.end()) {
      const auto [length, offset] = *best;
      Remove(offset);
      if (length > bytes) Insert(offset + bytes, length - bytes);
      return offset;
    }
    int64_t offset = size_;
    if (!holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == size_) {
      offset = holes_.rbegin()->first;
      Remove(offset);
    }
    size_ = offset + bytes;
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    if (holes_.contains(offset + bytes)) bytes += Remove(offset + bytes);
    const auto before = std::make_reverse_iterator(holes_.lower_bound(offset));
    if (before != holes_.rend() && before->first + before->second == offset) {
      offset = before->first;
      bytes += Remove(offset);
    }
    Insert(offset, bytes);
  }

 private:
  void Insert(int64_t offset, int64_t bytes) {
    holes_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  int64_t Remove(int64_t offset) {
    const int64_t bytes = holes_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  int64_t size_ = 0;
  std::map<int64_t, int64_t> holes_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

int64_t PackInTime(std::vector<Block>& blocks) {
  Heap heap;
  std::multimap<int, const Block*> live;
  for (const size_t b :
       Ordered(blocks, [](const Block& x) { return std::pair(x.first, -x.last); })) {
    Block& block = blocks[b];
    while (!live.empty() && live.begin()->first < block.first) {
      const Block* dead = live.extract(live.begin()).mapped();
      heap.Give(dead->offset, dead->bytes);
    }
    block.offset = heap.Take(block.bytes);
    live.emplace(block.last, &block);
  }
  return heap.size();
}

// What no packing can go below.
int64_t MostLiveBytes(const std::vector<Block>& blocks) {
  std::map<int, int64_t> changes;
  for (const Block& block : blocks) {
    changes[block.first] += block.bytes;
    changes[block.last + 1] -= block.bytes;
  }
  int64_t live = 0, most = 0;
  for (const auto& [time, change] : changes) most = std::max(most, live += change);
  return most;
}

// The lowest gap for a block. Each period lists the blocks that are needed in it, by offset.
int64_t LowestGap(const Block& block, std::span<const std::vector<Block>> periods) {
  std::vector<size_t> passed(periods.size());
  int64_t offset = 0;
  for (size_t p = 0, content = 0; content < periods.size(); p = (p + 1) % periods.size()) {
    const int64_t before = offset;
    size_t next = passed[p];
    for (; next < periods[p].size(); ++next) {
      const Block& other = periods[p][next];
      if (other.offset >= offset + block.bytes) break;
      if (other.last >= block.first && other.first <= block.last)
        offset = std::max(offset, other.offset + other.bytes);
    }
    passed[p] = next;
    content = offset == before ? content + 1 : 1;
  }
  return offset;
}

// The largest first, each in the lowest gap among those that it meets.
int64_t PackBySize(std::vector<Block>& blocks) {
  int64_t end = 1;
  for (const Block& block : blocks) end = std::max<int64_t>(end, block.last + 1);
  std::vector<std::vector<Block>> periods(blocks.size() / kBlocksInPeriod + 1);
  const auto period_of = [&](int time) { return time * std::ssize(periods) / end; };
  int64_t size = 0;
  for (const size_t b :
       Ordered(blocks, [](const Block& x) { return std::pair(-x.bytes, x.first - x.last); })) {
    Block& block = blocks[b];
    const std::span own(periods.begin() + period_of(block.first),
                        periods.begin() + period_of(block.last) + 1);
    block.offset = LowestGap(block, own);
    for (std::vector<Block>& placed : own)
      placed.insert(std::ranges::upper_bound(placed, block.offset, {}, &Block::offset), block);
    size = std::max(size, block.offset + block.bytes);
  }
  return size;
}

}  // namespace

int64_t PackBlocks(std::vector<Block>& blocks) {
  const int64_t in_time = PackInTime(blocks);
  if (blocks.size() > kMostPackedBySize ||
      (blocks.size() > kFewBlocks && in_time <= kToleratedWaste * MostLiveBytes(blocks))) {
    return in_time;
  }
  std::vector<Block> other = blocks;
  const int64_t by_size = PackBySize(other);
  if (by_size < in_time) blocks = std::move(other);
  return std::min(in_time, by_size);
}

}  // namespace partita
