#include "program/gpu/experts_layout.h"

#include <utility>

#include "graph/arithmetic.h"
#include "program/gpu/workspace.h"

namespace partita {

ExpertsLayout::ExpertsLayout(const ExpertsDescription& sizes) {
  const auto reserve = [&](int64_t size) {
    return std::exchange(bytes, bytes + RoundUp(size, kOperandAlignment));
  };
  constexpr int64_t kIndexBytes = sizeof(int32_t);
  const int64_t choices = sizes.tokens() * sizes.choices;
  starts = reserve((sizes.held + 1) * kIndexBytes);
  row_of = reserve(choices * kIndexBytes);
  choice_of = reserve(sizes.most_rows() * kIndexBytes);
  counts = reserve(sizes.held * CeilDiv(choices, kSortedChunk) * kIndexBytes);
  if (sizes.weight > ExpertsOperand::kDown) return;

  const int64_t column_bytes = sizes.most_rows() * SizeOf(sizes.dtype);
  library = reserve(kLibraryBytes + sizes.held * kLibraryBytesOfExpert);
  wide_rows = reserve(column_bytes * sizes.width);
  if (sizes.pass == ExpertsPass::kForward) inner_rows = reserve(column_bytes * sizes.inner);
  if (sizes.pass == ExpertsPass::kGradient)
    inner_rows = reserve(sizes.most_rows() * sizes.inner * sizeof(float));
}

}  // namespace partita
