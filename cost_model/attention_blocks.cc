#include "cost_model/attention_blocks.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "graph/arithmetic.h"

namespace partita {
namespace {

constexpr int64_t kWidthStep = 8;
constexpr int64_t kRowStep = 16;  // Of keys too. So many rows of 8 16-bit elements are 256 bytes.
constexpr int64_t kWidestDnnHead = 256;
constexpr int64_t kWidestTiledHead = 128;
// To give the same bits in every run, cuDNN's gradient stores all scores, in 16 bits.
constexpr double kMostStoredScores = 0x1p31;

// The most holds enough rows to fill a GPU. Below it, the workspace stays in proportion to the
// call.
constexpr int64_t kLeastBudget = 1 << 20;
constexpr int64_t kMostBudget = 256 << 20;
constexpr int64_t kBudgetPerOperandByte = 8;

// Fewer rows would leave the products' tiles empty.
constexpr int64_t kFewestRows = 64;
// A causal block wastes the half of its last square that is masked, so it is small beside the keys.
// But each block also reads and writes all of its keys' gradients.
constexpr int64_t kFewestCausalRows = 256;
constexpr int64_t kKeysPerCausalQuery = 8;
// A window's blocks may waste more, since they are small and their launches would outlast them.
constexpr int64_t kWindowKeysPerQuery = 4;
// Each length of a range of keys has products of its own to choose algorithms for.
constexpr int64_t kMostKeyLengths = 32;

// The most keys that one query sees.
int64_t Reach(const AttentionDescription& sizes) {
  return sizes.mask.window > 0 ? std::min(sizes.mask.window, sizes.keys) : sizes.keys;
}

// What both ends of a block's keys are multiples of.
int64_t KeyStep(const AttentionDescription& sizes) {
  const int64_t reach = RoundUp(Reach(sizes), kRowStep);
  return std::bit_ceil<uint64_t>(std::max(reach / kMostKeyLengths, kRowStep));
}

int64_t QueriesThatWasteLittle(const AttentionDescription& sizes) {
  return std::min(sizes.keys / kKeysPerCausalQuery, Reach(sizes) / kWindowKeysPerQuery);
}

int64_t MostKeysOfABlock(const AttentionDescription& sizes) {
  const int64_t most_queries = std::max(kFewestCausalRows, QueriesThatWasteLittle(sizes));
  const int64_t step = KeyStep(sizes);
  return std::min(RoundUp(Reach(sizes) + most_queries, step) + step, RoundUp(sizes.keys, kRowStep));
}

int64_t BlockQueries(const AttentionDescription& sizes, int64_t rows_that_fit) {
  int64_t queries = std::max(rows_that_fit, kFewestRows) / sizes.group;
  if (sizes.mask.HidesKeys()) {
    queries =
        std::min(queries, std::max(kFewestCausalRows / sizes.group, QueriesThatWasteLittle(sizes)));
  }
  if (queries < sizes.queries) {
    const int64_t step = kRowStep / std::gcd(kRowStep, sizes.group);
    queries = std::bit_floor<uint64_t>(std::max(queries, step));
  }
  return std::min(queries, sizes.queries);
}

bool SuitsFusedKernels(const AttentionDescription& sizes, int64_t widest) {
  const auto suits = [&](int64_t side) { return side % kWidthStep == 0 && side <= widest; };
  return IsHalf(sizes.dtype) && suits(sizes.width) && suits(sizes.value_width);
}

// docs/cuda-libraries.md gives the reason for each.
bool DnnLacksForm(const AttentionDescription& call) {
  const double scores = 1.0 * call.batch * call.query_heads() * call.queries * call.keys;
  return call.drops() || call.has_documents || call.cap != 0 ||
         (call.mask.window > 0 && call.has_bias) ||
         (call.backward && call.is_repeatable && scores > kMostStoredScores);
}

}  // namespace

bool RunsInTiles(const AttentionDescription& attention) {
  return DnnLacksForm(attention) && !attention.trains_bias &&
         SuitsFusedKernels(attention, kWidestTiledHead);
}

bool NeedsBlocks(const AttentionDescription& attention) {
  return DnnLacksForm(attention) ? !RunsInTiles(attention)
                                 : !SuitsFusedKernels(attention, kWidestDnnHead);
}

AttentionBlocks::AttentionBlocks(const AttentionDescription& sizes)
    : sizes(sizes),
      rows(RoundUp(sizes.queries * sizes.group, kRowStep)),
      keys(RoundUp(sizes.keys, kRowStep)),
      width(RoundUp(sizes.width, kWidthStep)),
      value_width(RoundUp(sizes.value_width, kWidthStep)) {
  constexpr int64_t kWide = sizeof(float);
  const int64_t size = SizeOf(sizes.dtype);
  const int64_t narrow = IsHalf(sizes.dtype) ? size : 0;
  // The gradient has twice the operands, and twice the arrays of scores.
  const int64_t copies = sizes.backward ? 2 : 1;
  const int64_t operand_bytes = copies * sizes.batch * sizes.key_heads * size *
                                (sizes.queries * sizes.group + sizes.keys) *
                                (sizes.width + sizes.value_width);
  budget = std::clamp(kBudgetPerOperandByte * operand_bytes, kLeastBudget, kMostBudget);
  const int64_t block_keys = MostKeysOfABlock(sizes);
  block_queries = BlockQueries(sizes, budget / 2 / (copies * (kWide + narrow) * block_keys));

  const int64_t scores = block_queries * sizes.group * block_keys;
  head_bytes[kQueries] = rows * width * size;
  head_bytes[kKeys] = keys * width * size;
  head_bytes[kValues] = keys * value_width * size;
  head_bytes[kResults] = rows * (sizes.backward ? width : value_width) * kWide;
  head_bytes[kScores] = scores * kWide;
  head_bytes[kNarrowWeights] = scores * narrow;
  if (sizes.backward) {
    head_bytes[kOutSlopes] = rows * value_width * size;
    head_bytes[kKeySlopes] = keys * width * kWide;
    head_bytes[kValueSlopes] = keys * value_width * kWide;
    head_bytes[kWeightSlopes] = scores * kWide;
    // Under a cap, the bias's gradient differs from that of the dots, so both are kept.
    head_bytes[kNarrowScoreSlopes] = scores * (sizes.trains_bias && sizes.cap != 0 ? size : narrow);
  } else {
    head_bytes[kRowFactors] = rows * kWide;
  }
  const int64_t heads = budget / std::reduce(head_bytes.begin(), head_bytes.end());
  round_heads = std::clamp<int64_t>(heads, 1, sizes.key_heads);
  round_items = std::clamp<int64_t>(heads / sizes.key_heads, 1, sizes.batch);
}

int64_t AttentionBlocks::Blocks() const { return CeilDiv(sizes.queries, block_queries); }

int64_t AttentionBlocks::Rounds() const {
  return CeilDiv(sizes.batch, round_items) * CeilDiv(sizes.key_heads, round_heads);
}

AttentionBlocks::Range AttentionBlocks::QueriesOf(int64_t block) const {
  const int64_t begin = block * block_queries;
  return {begin, std::min(block_queries, sizes.queries - begin)};
}

AttentionBlocks::Range AttentionBlocks::KeysOf(Range queries, int64_t first_query) const {
  const KeyRange seen = sizes.mask.KeysOfRun(first_query + queries.begin, queries.size, keys);
  const int64_t step = KeyStep(sizes);
  const int64_t begin = seen.begin / step * step;
  return {begin, std::min(keys, RoundUp(seen.end, step)) - begin};
}

}  // namespace partita
