#pragma once

#include <array>
#include <cstdint>

#include "ops_info/call.h"

namespace partita {

// How a GPU multiplies matrices in FP8.
enum class Fp8Path : uint8_t {
  kEmulated,  // In bf16.
  kByRows,    // With no scales. Kernels give each row one before, and apply them afterwards.
  kByBlocks,  // With the blocks' scales.
};

// Where an Fp8MatMul has its copies in the workspace, in bytes. The algorithm's part comes last.
struct Fp8Layout {
  Fp8Layout(const Call& call, Fp8Path path);

  // For each factor: its codes under its rows' scales; and those scales, or else its blocks' as
  // Blackwell takes them.
  std::array<int64_t, 2> codes = {};
  std::array<int64_t, 2> scales = {};
  bool stages_result = false;  // If it is padded, or lacks its scales.
  int64_t result = 0;
  int64_t staged_bytes = 0;
  int64_t algorithm_bytes = 0;
};

}  // namespace partita
