// Stands in for CUTLASS's grouped products. It throws where the real kernel would not start, or
// would give wrong results and no error.

#include "tests/runtime/cuda/simulator/cutlass.h"

#include <Eigen/Core>
#include <cstring>
#include <stdexcept>

#include "graph/array.h"
#include "runtime/cuda/experts/cutlass/groups.h"
#include "tests/runtime/cuda/simulator/node.h"

namespace partita::cuda {
namespace {

using GroupMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

void ExpectOfGroups(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("CUTLASS needs ") + rule);
}

// What the GPU's engine for copies of tiles asks of a matrix.
void ExpectCopyable(const void* data, DType dtype, int64_t columns, int64_t pitch) {
  ExpectOfGroups(reinterpret_cast<uintptr_t>(data) % 16 == 0 && pitch * SizeOf(dtype) % 16 == 0,
                 "rows at multiples of 16 bytes");
  ExpectOfGroups(columns > 0 && pitch >= columns, "rows that are not empty and do not overlap");
}

GroupMatrix ReadGroupMatrix(const void* data, DType dtype, int rows, int columns, int64_t pitch) {
  ExpectCopyable(data, dtype, columns, pitch);
  GroupMatrix matrix(rows, columns);
  for (int row = 0; row < rows; ++row) {
    ConvertElements(static_cast<const char*>(data) + row * pitch * SizeOf(dtype), dtype,
                    &matrix(row, 0), DType::kFloat32, columns);
  }
  return matrix;
}

void MultiplyGroup(const CutlassGroups& call, int g) {
  const GroupTables& tables = call.tables;
  const auto [m, n, k] = tables.sizes[g];
  if (m == 0) return;
  ExpectOfGroups(m > 0 && n > 0 && k > 0, "sizes above 0");
  const auto factor = [](const void* data, int rows, int columns, int64_t pitch,
                         bool transposed) -> GroupMatrix {
    if (!transposed) return ReadGroupMatrix(data, DType::kBFloat16, rows, columns, pitch);
    return ReadGroupMatrix(data, DType::kBFloat16, columns, rows, pitch).transpose();
  };
  const GroupMatrix a =
      factor(tables.a[g], m, k, tables.a_pitches[g], call.form == GroupForm::kOfTranspose);
  const GroupMatrix b =
      factor(tables.b[g], k, n, tables.b_pitches[g], call.form == GroupForm::kByTranspose);
  GroupMatrix d = a.lazyProduct(b);

  const DType result = call.wide ? DType::kFloat32 : DType::kBFloat16;
  const int64_t pitch = tables.d_pitches[g];
  if (call.has_addend) d += ReadGroupMatrix(tables.c[g], result, m, n, pitch);
  ExpectCopyable(tables.d[g], result, n, pitch);
  for (int row = 0; row < m; ++row) {
    ConvertElements(&d(row, 0), DType::kFloat32,
                    static_cast<char*>(tables.d[g]) + row * pitch * SizeOf(result), result, n);
  }
}

}  // namespace

void LaunchCutlassGroups(cudaStream_t stream, const CutlassGroups& call) {
  const simulator::Gpu gpu = simulator::CurrentGpu();
  ExpectOfGroups(gpu.major == 9 && gpu.minor == 0, "compute capability 9.0");
  ExpectOfGroups(call.groups > 0, "a first group");
  ExpectOfGroups(call.multiprocessors >= 2, "room for a cluster of two blocks");
  ExpectOfGroups(!call.wide || call.form != GroupForm::kByTranspose, "a kernel that was built");
  ExpectOfGroups(reinterpret_cast<uintptr_t>(call.scratch) % 128 == 0, "aligned descriptors");
  ++simulator::cutlass_launches;
  simulator::Enqueue(stream, [call] {
    std::memset(call.scratch, 0xff, CutlassGroups::kScratchBytes);
    for (int g = 0; g < call.groups; ++g) MultiplyGroup(call, g);
  });
}

}  // namespace partita::cuda
