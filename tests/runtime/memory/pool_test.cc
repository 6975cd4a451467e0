#include "runtime/memory/pool.h"

#include <algorithm>
#include <list>
#include <random>
#include <vector>

#include "runtime/cpu/backend.h"
#include "tests/support/refusal.h"

namespace partita {
namespace {

constexpr int64_t kCell = Pool::kAlignment;

struct Live {
  Pool::Block block;
  std::vector<std::byte> contents;
  std::byte* pinned_at = nullptr;

  int64_t cells() const { return std::max<int64_t>((contents.size() + kCell - 1) / kCell, 1); }
};

Live Fill(Pool::Block block, int64_t bytes, std::mt19937& random) {
  Live live{std::move(block), std::vector<std::byte>(bytes)};
  std::generate(live.contents.data(), live.contents.data() + bytes,
                [&] { return std::byte(random()); });
  std::copy_n(live.contents.data(), bytes, live.block.address());
  return live;
}

bool IsIntact(const Live& live) {
  return std::equal(live.contents.data(), live.contents.data() + live.contents.size(),
                    live.block.address());
}

// The model: which cells are taken, as the blocks' addresses tell.
std::vector<bool> CellsTaken(const std::list<Live>& blocks, const std::byte* start, int64_t cells) {
  std::vector<bool> taken(cells);
  for (const Live& live : blocks) {
    const int64_t offset = live.block.address() - start;
    EXPECT_EQ(offset % kCell, 0);
    for (int64_t cell = offset / kCell; cell < offset / kCell + live.cells(); ++cell) {
      EXPECT_FALSE(taken.at(cell)) << "two blocks hold cell " << cell;
      taken[cell] = true;
    }
  }
  return taken;
}

int64_t LongestGap(const std::vector<bool>& taken) {
  int64_t longest = 0, run = 0;
  for (const bool cell : taken) longest = std::max(longest, run = cell ? 0 : run + 1);
  return longest;
}

TEST(Pool, FollowsASimpleModelThroughRandomUse) {
  constexpr int64_t kCells = 64;
  const auto backend = MakeCpuBackend(1);
  int refusals = 0, rescues = 0;
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Pool pool(*backend, "cpu", kCells * kCell);
    const bool defragments = seed % 4 != 0;
    const bool pins = seed % 2 != 0;
    pool.set_defragments(defragments);
    const std::byte* const start = pool.Allocate(1).address();
    std::list<Live> blocks;
    for (int turn = 0; turn < 300; ++turn) {
      const PoolUsage before = pool.usage();
      const bool any_pinned =
          std::ranges::any_of(blocks, [](const Live& live) { return live.pinned_at != nullptr; });
      const auto chosen = std::next(blocks.begin(), random() % std::max<size_t>(blocks.size(), 1));
      if (const int action = random() % 20; action < 10) {
        const int64_t bytes = random() % (8 * kCell);
        const int64_t needed = std::max<int64_t>(bytes, 1);
        try {
          blocks.push_back(Fill(pool.Allocate(bytes), bytes, random));
          EXPECT_EQ(pool.usage().compactions - before.compactions,
                    needed > before.largest_hole_bytes);
          rescues += needed > before.largest_hole_bytes;
        } catch (const OutOfMemory& error) {
          ++refusals;
          EXPECT_EQ(error.asked_bytes(), bytes);
          EXPECT_GT(needed, defragments && !any_pinned ? before.free_bytes
                                                       : pool.usage().largest_hole_bytes);
        }
      } else if (action == 10) {
        pool.Compact();
        if (!any_pinned) {
          EXPECT_EQ(pool.usage().largest_hole_bytes, before.free_bytes);
        }
      } else if (action < 13 && pins && !blocks.empty()) {
        chosen->pinned_at == nullptr ? chosen->block.Pin() : chosen->block.Unpin();
        chosen->pinned_at = chosen->pinned_at == nullptr ? chosen->block.address() : nullptr;
      } else if (!blocks.empty() && chosen->pinned_at == nullptr) {
        blocks.erase(chosen);
      }

      const std::vector<bool> taken = CellsTaken(blocks, start, kCells);
      ASSERT_EQ(pool.usage().free_bytes, std::count(taken.begin(), taken.end(), false) * kCell);
      ASSERT_EQ(pool.usage().largest_hole_bytes, LongestGap(taken) * kCell);
      for (const Live& live : blocks) {
        ASSERT_TRUE(IsIntact(live));
        ASSERT_TRUE(live.pinned_at == nullptr || live.pinned_at == live.block.address());
      }
    }
  }
  EXPECT_GT(refusals, 100);
  EXPECT_GT(rescues, 50);
}

TEST(Pool, ALargeBlockSlidesOverItself) {
  constexpr int64_t kBytes = 9 << 20;
  const auto backend = MakeCpuBackend(2);
  std::mt19937 random(1);
  Pool pool(*backend, "cpu", kBytes + 2 * kCell);
  Pool::Block small = pool.Allocate(kCell);
  const Live large = Fill(pool.Allocate(kBytes), kBytes, random);
  const std::byte* const start = small.address();
  small = {};
  small = pool.Allocate(2 * kCell);
  EXPECT_EQ(large.block.address(), start);
  EXPECT_TRUE(IsIntact(large));
}

TEST(Pool, LaterBlocksFillTheRoomBeforeAPinnedOne) {
  const auto backend = MakeCpuBackend(1);
  Pool pool(*backend, "cpu", 4 * kCell);
  Pool::Block first = pool.Allocate(kCell);
  Pool::Block pinned = pool.Allocate(kCell);
  const Pool::Block last = pool.Allocate(kCell);
  pinned.Pin();
  first = {};
  EXPECT_EQ(pool.Allocate(2 * kCell).address(), pinned.address() + kCell);
}

TEST(Pool, ANewReserveTakesTheBlocksAlong) {
  const auto backend = MakeCpuBackend(1);
  std::mt19937 random(1);
  Pool pool(*backend, "cpu", 4 * kCell);
  Pool::Block first = pool.Allocate(kCell);
  Live kept = Fill(pool.Allocate(2 * kCell), 2 * kCell, random);
  first = {};
  EXPECT_THROW(pool.SetReserve(kCell), OutOfMemory);
  for (const int64_t cells : {2, 100}) {
    pool.SetReserve(cells * kCell + 1);
    EXPECT_EQ(pool.usage().largest_hole_bytes, (cells - 2) * kCell);
    EXPECT_TRUE(IsIntact(kept));
  }
  EXPECT_THROW(pool.SetReserve(int64_t{1} << 60), std::runtime_error);
  EXPECT_TRUE(IsIntact(kept));
  kept.block.Pin();
  EXPECT_REFUSED(pool.SetReserve(8 * kCell), "pinned");
}

}  // namespace
}  // namespace partita
