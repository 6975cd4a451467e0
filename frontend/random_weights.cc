#include <Eigen/Core>
#include <algorithm>
#include <numbers>
#include <thread>
#include <vector>

#include "frontend/stable_hash.h"
#include "frontend/weights.h"
#include "ops_info/ops/philox.h"

namespace partita {
namespace {

// An endless row of random numbers, to be read at any index.
class RandomSequence {
 public:
  RandomSequence(uint64_t seed, uint64_t stream, const Initialization& start)
      : seed_(seed),
        stream_(stream),
        mean_(start.mean),
        deviation_(start.deviation),
        is_uniform_(start.is_uniform) {}

  void Read(int64_t index, int64_t count, float* target) {
    while (count > 0) {
      if (index / kBlock != block_) Draw(index / kBlock);
      const int64_t taken = std::min(count, kBlock - index % kBlock);
      target = std::copy_n(values_.data() + index % kBlock, taken, target);
      index += taken;
      count -= taken;
    }
  }

 private:
  // Whole blocks keep each element in one lane of the vector code, however it is asked for.
  static constexpr int64_t kBlock = 128;
  static constexpr int64_t kPairs = kBlock / 2;

  void Draw(int64_t block) {
    block_ = block;
    for (int64_t i = 0; i < kBlock; i += 4) {
      const PhiloxWords words =
          RandomWords(seed_, stream_ >> 32, stream_, (block * kBlock + i) / 4);
      for (int w = 0; w < 4; ++w) values_[i + w] = static_cast<int32_t>(words.word[w] >> 8) + 1;
    }
    values_ *= 0x1p-24F;  // Uniform on (0, 1].
    if (is_uniform_) {
      values_ = mean_ + deviation_ * std::numbers::sqrt3_v<float> * (2 * values_ - 1);
      return;
    }
    // The Box-Muller transform.
    const Eigen::Array<float, kPairs, 1> radius = (-2 * values_.head<kPairs>().log()).sqrt();
    const Eigen::Array<float, kPairs, 1> angle =
        2 * std::numbers::pi_v<float> * values_.tail<kPairs>();
    values_.head<kPairs>() = radius * angle.cos();
    values_.tail<kPairs>() = radius * angle.sin();
    values_ = mean_ + deviation_ * values_;
  }

  uint64_t seed_;
  uint64_t stream_;
  float mean_;
  float deviation_;
  bool is_uniform_;
  int64_t block_ = -1;
  Eigen::Array<float, kBlock, 1> values_;
};

// Fills the shard's local positions from `begin` to `end`.
void FillPart(RandomSequence sequence, StridedCopy runs, float* values, int64_t begin,
              int64_t end) {
  int64_t length = 1;
  if (runs.source_strides.back() == 1) {
    length = runs.extents.back();
    runs.extents.pop_back();
  }
  while (begin < end) {
    int64_t first = runs.source_offset + begin % length;
    int64_t run = begin / length;
    for (size_t d = runs.extents.size(); d > 0; run /= runs.extents[--d])
      first += run % runs.extents[d - 1] * runs.source_strides[d - 1];
    const int64_t count = std::min(length - begin % length, end - begin);
    sequence.Read(first, count, values + begin);
    begin += count;
  }
}

// On several threads, or a GPU would wait longer for its weights than for all else.
void FillRandom(const RandomSequence& sequence, const Shard& shard, std::span<float> values) {
  constexpr int64_t kSmallestPart = 1 << 18;
  constexpr int64_t kMostParts = 16;
  const int64_t size = values.size();
  const int64_t parts = std::clamp<int64_t>(size / kSmallestPart, 1, kMostParts);
  const StridedCopy runs = CopyOut(shard);
  std::vector<std::jthread> others;
  for (int64_t part = 1; part < parts; ++part) {
    others.emplace_back(FillPart, sequence, runs, values.data(), size * part / parts,
                        size * (part + 1) / parts);
  }
  FillPart(sequence, runs, values.data(), 0, size / parts);
}

void ZeroRow(int64_t row, const Shard& shard, std::span<float> values) {
  const std::vector<int64_t> rows = shard.GlobalIndices(0);
  const auto found = std::ranges::find(rows, row);
  if (found == rows.end()) return;
  const size_t width = values.size() / rows.size();
  std::ranges::fill(values.subspan((found - rows.begin()) * width, width), 0.0F);
}

}  // namespace

WeightReader RandomWeights(const Model& model, uint64_t seed) {
  return [starts = model.initializations, given = model.first_values, path = model.path, seed](
             const std::string& name, const Shard& shard) {
    if (given.contains(name)) return ExtractShard(given.at(name), shard);
    if (!starts.contains(name)) {
      throw InputError(
          "{}: partita cannot draw '{}' as transformers does; make the model there, save it with "
          "save_pretrained, and train that folder",
          path, name);
    }
    const Initialization& start = starts.at(name);
    Array local(DType::kFloat32, shard.LocalShape());
    const std::span<float> values = local.values<float>();
    const float mean = start.mean;
    const float deviation = start.deviation;
    if (deviation == 0) std::ranges::fill(values, mean);
    if (deviation != 0) FillRandom({seed, StableHash(name), start}, shard, values);
    if (start.zero_row) ZeroRow(*start.zero_row, shard, values);
    return local;
  };
}

}  // namespace partita
