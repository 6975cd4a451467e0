#pragma once

// Counter-based random numbers: an element's number depends on its global index, and not on the
// rank or thread that computes it.

#include <cstdint>

#include "ops_info/ops/host_device.h"

namespace partita {

struct PhiloxWords {
  uint32_t word[4];
};

// Philox4x32 with 10 rounds (Salmon, Moraes, Dror and Shaw, 2011), in place. Several counters go
// through each round together, which keeps a GPU's multipliers busy.
template <int kCount>
PARTITA_HOST_DEVICE void Philox4x32(PhiloxWords (&counters)[kCount], uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; ++round) {
    for (PhiloxWords& counter : counters) {
      const uint64_t first = uint64_t{0xD2511F53} * counter.word[0];
      const uint64_t second = uint64_t{0xCD9E8D57} * counter.word[2];
      counter = {{static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key0,
                  static_cast<uint32_t>(second),
                  static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key1,
                  static_cast<uint32_t>(first)}};
    }
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// The words of the global indices from 4 * block on. Only the low 32 bits of `step` and of `stream`
// count.
template <int kCount>
PARTITA_HOST_DEVICE void RandomWords(uint64_t seed, uint64_t step, uint64_t stream, uint64_t block,
                                     PhiloxWords (&words)[kCount]) {
  for (PhiloxWords& counter : words) {
    counter = {{static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32),
                static_cast<uint32_t>(step), static_cast<uint32_t>(stream)}};
    ++block;
  }
  Philox4x32(words, static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32));
}

PARTITA_HOST_DEVICE PhiloxWords RandomWords(uint64_t seed, uint64_t step, uint64_t stream,
                                            uint64_t block) {
  PhiloxWords words[1];
  RandomWords(seed, step, stream, block, words);
  return words[0];
}

// Dropout keeps an element whose word is at least this. `rate` lies in [0, 1).
PARTITA_HOST_DEVICE uint32_t KeepThreshold(double rate) {
  return static_cast<uint32_t>(rate * 0x1p32);
}

PARTITA_HOST_DEVICE bool Keep(uint64_t seed, uint64_t step, uint64_t stream, uint64_t global_index,
                              double rate) {
  const PhiloxWords words = RandomWords(seed, step, stream, global_index / 4);
  return words.word[global_index % 4] >= KeepThreshold(rate);
}

}  // namespace partita
