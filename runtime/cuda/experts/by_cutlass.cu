// Describes the groups to CUTLASS on the device, and does for empty ones what it cannot.

#include <cstddef>
#include <utility>

#include "runtime/cuda/experts/grouped_product.h"
#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {
namespace {

GroupTables TablesAt(std::byte* next, int groups) {
  GroupTables tables;
  const auto place = [&]<typename T>(T*& table) {
    table = reinterpret_cast<T*>(std::exchange(next, next + groups * sizeof(T)));
  };
  place(tables.a);
  place(tables.b);
  place(tables.c);
  place(tables.d);
  place(tables.a_pitches);
  place(tables.b_pitches);
  place(tables.d_pitches);
  place(tables.sizes);
  return tables;
}

void FillTables(cudaStream_t stream, const GroupedProduct& product, const GroupTables& tables) {
  const int64_t factor_bytes = SizeOf(product.a.dtype);
  const int64_t result_bytes = SizeOf(product.d.dtype);
  const void* addend = product.addend == nullptr ? product.d.data : product.addend;
  ThreadForEach(stream, product.groups, [=] __device__(int64_t g) {
    Group group = product.GroupAt(g);
    if (group.sizes.k == 0) group.sizes.m = 0;
    tables.sizes[g] = group.sizes;
    tables.a[g] = static_cast<const char*>(product.a.data) + group.a * factor_bytes;
    tables.b[g] = static_cast<const char*>(product.b) + group.b * factor_bytes;
    tables.c[g] = static_cast<const char*>(addend) + group.d * result_bytes;
    tables.d[g] = static_cast<char*>(product.d.data) + group.d * result_bytes;
    tables.a_pitches[g] = product.a_pitch();
    tables.b_pitches[g] = product.b_pitch();
    tables.d_pitches[g] = product.sizes.n;
  });
}

// The result of a group without rows is its addend, or zeros.
void FinishEmptyGroups(cudaStream_t stream, const GroupedProduct& product) {
  constexpr int64_t kBlocksOfGroup = 64;
  const int64_t packs = int64_t{product.sizes.m} * product.sizes.n / FullPackSize(product.d.dtype);
  const auto* addend = static_cast<const uint4*>(product.addend);
  auto* d = static_cast<uint4*>(product.d.data);
  BlockForEach(stream, product.groups * kBlocksOfGroup, [=] __device__(int64_t task) {
    const int64_t g = task / kBlocksOfGroup;
    if (product.GroupAt(g).sizes.k > 0) return;
    for (int64_t at = g * packs + task % kBlocksOfGroup * kBlockSize + threadIdx.x;
         at < (g + 1) * packs; at += kBlocksOfGroup * kBlockSize) {
      d[at] = addend == nullptr ? uint4{} : addend[at];
    }
  });
}

}  // namespace

bool CutlassTakes(const GroupedProduct& product, int capability) {
  const auto is_aligned = [](int pitch) {
    return pitch > 0 && pitch % FullPackSize(DType::kBFloat16) == 0;
  };
  return capability == 90 && product.a.dtype == DType::kBFloat16 && is_aligned(product.a_pitch()) &&
         is_aligned(product.sizes.n);
}

void LaunchGroupsByCutlass(cudaStream_t stream, const GroupedProduct& product, int multiprocessors,
                           void* scratch) {
  const GroupTables tables =
      TablesAt(static_cast<std::byte*>(scratch) + CutlassGroups::kScratchBytes, product.groups);
  FillTables(stream, product, tables);
  LaunchCutlassGroups(stream, {.form = product.form,
                               .wide = product.d.dtype != product.a.dtype,
                               .has_addend = product.addend != nullptr,
                               .groups = product.groups,
                               .tables = tables,
                               .multiprocessors = multiprocessors,
                               .scratch = scratch});
  if (product.sums_rows() && product.addend != product.d.data) FinishEmptyGroups(stream, product);
}

}  // namespace partita::cuda
