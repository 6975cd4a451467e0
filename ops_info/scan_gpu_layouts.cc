#include "ops_info/scan_gpu_layouts.h"

#include <algorithm>
#include <utility>

#include "graph/arithmetic.h"

namespace partita {
namespace {

class FloatPlaces {
 public:
  int64_t Add(int64_t floats, bool is_needed = true) {
    constexpr int64_t kAlignment = 64;
    return std::exchange(end_, end_ + (is_needed ? RoundUp(floats, kAlignment) : 0));
  }
  int64_t bytes() const { return end_ * sizeof(float); }

 private:
  int64_t end_ = 0;
};

}  // namespace

LinearAttentionGpuLayout::LinearAttentionGpuLayout(const LinearAttentionDescription& sizes) {
  constexpr int64_t kLongestRun = 4;
  constexpr int64_t kMostWorkers = 256;  // About two for each multiprocessor.
  chunks = CeilDiv(sizes.length, kChunk);
  run = std::clamp<int64_t>(sizes.group, 1, kLongestRun);
  runs = CeilDiv(sizes.group, run);
  const int64_t items = sizes.batch * sizes.heads() * chunks;
  workers = std::min(items, kMostWorkers);
  table_floats = 3 * kChunk * sizes.decays + (sizes.decays == 1 ? kSquare : 0);
  scratch_floats = kSquare;
  if (sizes.backward) scratch_floats += kSquare + kChunk + (6 * kChunk + 1) * sizes.key_width;

  const int64_t all_states = items * sizes.key_width * sizes.value_width;
  const int64_t all_values = sizes.tokens() * sizes.heads() * sizes.value_width;
  const int64_t all_parts = runs * sizes.tokens() * sizes.key_heads * sizes.key_width;
  FloatPlaces places;
  tables = places.Add(items * table_floats);
  corrections = places.Add(items * kSquare, sizes.delta);
  states = places.Add(all_states);
  state_gradients = places.Add(all_states, sizes.backward);
  residuals = places.Add(all_values, sizes.delta);
  write_gradients = places.Add(all_values, sizes.backward);
  query_parts = places.Add(all_parts, sizes.backward);
  key_parts = places.Add(all_parts, sizes.backward);
  scratch = places.Add(workers * scratch_floats);
  bytes = places.bytes();
}

SelectiveScanGpuLayout::SelectiveScanGpuLayout(const SelectiveScanDescription& sizes) {
  chunks = CeilDiv(sizes.length, kChunk);
  bands = CeilDiv(sizes.channels, kBand);
  const int64_t all_states = sizes.batch * chunks * sizes.states * sizes.channels;
  FloatPlaces places;
  states = places.Add(all_states);
  state_gradients = places.Add(all_states, sizes.backward);
  write_parts = places.Add(bands * sizes.tokens() * sizes.states, sizes.backward);
  read_parts = places.Add(bands * sizes.tokens() * sizes.states, sizes.backward);
  bytes = places.bytes();
}

CausalConvGpuLayout::CausalConvGpuLayout(const CausalConvDescription& sizes) {
  parts = CeilDiv(sizes.tokens(), kPartTokens);
  FloatPlaces places;
  weight = places.Add(sizes.taps * sizes.channels);
  weight_parts = places.Add(parts * sizes.taps * sizes.channels, sizes.backward);
  bytes = places.bytes();
}

}  // namespace partita
