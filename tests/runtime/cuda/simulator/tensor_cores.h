#pragma once

// The instructions of runtime/cuda/kernels/tensor_cores.cuh, as the PTX manual describes them.

#include <bit>

#include "tests/runtime/cuda/simulator/threads.h"

namespace partita::cuda {

using simulator::AwaitCopies;
using simulator::StartCopy;

// mma.m16n8k16: a lane holds pairs of columns of a, of rows of b, and of columns of the sums.
template <typename T>
void Mma(float* sums, const uint32_t* a, const uint32_t* b) {
  const auto& lanes = simulator::ShareWithWarp({a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto element = [&](int line, int k, int word) {
    T pair[2];
    std::memcpy(static_cast<void*>(pair), &lanes[line % 8 * 4 + k % 8 / 2][word], sizeof(pair));
    return static_cast<float>(pair[k % 2]);
  };
  const int lane = threadIdx.x % 32;
  for (int e = 0; e < 4; ++e) {
    const int row = lane / 4 + e / 2 * 8;
    const int column = lane % 4 * 2 + e % 2;
    for (int k = 0; k < 16; ++k) {
      sums[e] += element(row, k, row / 8 + k / 8 * 2) * element(column, k, 4 + k / 8);
    }
  }
}

// ldmatrix.x4: each eight lanes name the rows of one matrix of 8 x 8.
template <bool kTransposed>
void LoadMatrices(uint32_t* pairs, const void* shared_row) {
  const auto& lanes = simulator::ShareWithWarp(simulator::OfferOf(shared_row));
  const int lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::array<uint16_t, 2> pair = {};
    for (int e = 0; e < 2; ++e) {
      const int along = lane % 4 * 2 + e;
      const uint16_t* row = nullptr;
      std::memcpy(&row, lanes[8 * matrix + (kTransposed ? along : lane / 4)].data(), sizeof(row));
      pair[e] = row[kTransposed ? lane / 4 : along];
    }
    pairs[matrix] = std::bit_cast<uint32_t>(pair);
  }
}

}  // namespace partita::cuda
