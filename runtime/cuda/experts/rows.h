#pragma once

// A row is a token's choice of an expert that this rank holds. These kernels sort the rows by
// expert, and move values between the tokens and their rows.

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// An expert's rows keep the order of their choices. The arrays are in device memory, so only the
// device knows how many rows there are.
struct SortedRows {
  static constexpr int kChunk = 512;  // So many choices are counted by one block.

  int tokens = 0;
  int choices = 1;  // Of each token.
  int experts = 1;
  int64_t first_expert = 0;
  int most_rows = 0;

  const int64_t* ids = nullptr;
  int* starts = nullptr;     // Each expert's first row, and then the number of rows.
  int* row_of = nullptr;     // For each choice. Negative if its expert is not held.
  int* choice_of = nullptr;  // For each row.
  int* counts = nullptr;     // Scratch, for each expert and chunk.

  PARTITA_HOST_DEVICE int all_choices() const { return tokens * choices; }
  PARTITA_HOST_DEVICE int chunks() const { return (all_choices() + kChunk - 1) / kChunk; }
};

// Fills the arrays from the ids.
void LaunchSortRows(cudaStream_t stream, const SortedRows& rows);

// Gives each row a copy of its token's `width` values.
void LaunchSpreadTokens(cudaStream_t stream, const SortedRows& rows, int width, In of_tokens,
                        void* of_rows);

// Gives each row a copy of its expert's `width` values.
void LaunchSpreadBiases(cudaStream_t stream, const SortedRows& rows, int width, In of_experts,
                        void* of_rows);

// A row counts as gate * (its values + its expert's bias). What is null is left out.
struct RowTerms {
  int width = 1;
  In values;
  const float* gates = nullptr;  // For each choice.
  const void* biases = nullptr;
};

// For each token, the sum of its rows, which have its type. `values` has a line for each row.
void LaunchSumByToken(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms,
                      void* sums);

// For each expert, the sum of its rows, plus `total` unless that is null. With gates, `values` has
// a line for each token instead. There are no biases.
void LaunchSumByExpert(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms, In total,
                       Out sums);

}  // namespace partita::cuda
