#include "runtime/cpu/widened_gemm.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "graph/arithmetic.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

// Each widened element then serves up to so many multiplications.
constexpr int64_t kMostSide = 1024;

// A stretch of m, n or k.
struct Side {
  int64_t first;
  int64_t size;
  int64_t extent;
};

int64_t PieceOf(int64_t extent) {
  return std::min(RoundUp(CeilDiv(extent, CeilDiv(extent, kMostSide)), simd::kMaxLanes), extent);
}

template <typename Visit>
void ForPieces(int64_t extent, const Visit& visit) {
  const int64_t piece = PieceOf(extent);
  for (int64_t first = 0; first < extent; first += piece)
    visit(Side{first, std::min(piece, extent - first), extent});
}

class WidenedGemm final : public Kernel {
 public:
  WidenedGemm(const Gemm& gemm, DType result, bool has_addend, int threads)
      : gemm_(gemm),
        result_(result),
        has_addend_(has_addend),
        threads_(threads),
        a_(layout_.Add<float>(PieceOf(gemm.m) * PieceOf(gemm.k))),
        b_(layout_.Add<float>(PieceOf(gemm.k) * PieceOf(gemm.n))),
        sum_(layout_.Add<float>(PieceOf(gemm.m) * PieceOf(gemm.n))) {
    const auto sizes = [](int64_t extent) {
      return std::array{PieceOf(extent), (extent - 1) % PieceOf(extent) + 1};
    };
    for (const int64_t m : sizes(gemm.m)) {
      for (const int64_t n : sizes(gemm.n)) {
        for (const int64_t k : sizes(gemm.k)) AddProducts(m, n, k);
      }
    }
  }

  int64_t WorkspaceBytes() const override { return layout_.bytes() + inner_bytes_; }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    for (int64_t index = 0; index < gemm_.batch; ++index) {
      ForPieces(gemm_.m, [&](Side m) {
        ForPieces(gemm_.n, [&](Side n) { RunPiece(inputs, outputs[0], index, m, n, workspace); });
      });
    }
  }

 private:
  void AddProducts(int64_t m, int64_t n, int64_t k) {
    const Gemm piece{DType::kFloat32, 1, m, n, k, gemm_.transpose_a, gemm_.transpose_b};
    for (const bool adds : {false, true}) {
      std::unique_ptr<Kernel>& product = products_[{m, n, k}][adds ? 1 : 0];
      product = PrepareBlockedGemm(piece, {.has_addend = adds}, threads_);
      inner_bytes_ = std::max(inner_bytes_, product->WorkspaceBytes());
    }
  }

  static int64_t OffsetOf(int64_t index, Side rows, Side columns) {
    return (index * rows.extent + rows.first) * columns.extent + columns.first;
  }

  void Convert(simd::ConstFloats from, simd::Floats to, const simd::Block& block) const {
    Parallel(threads_, block.rows, block.columns).ForRanges([&](int64_t begin, int64_t end) {
      simd::ConvertBlock(from + begin * block.from_stride, to + begin * block.to_stride,
                         {end - begin, block.columns, block.from_stride, block.to_stride}, 1);
    });
  }

  void Widen(simd::ConstFloats matrices, int64_t index, Side rows, Side columns, bool is_transposed,
             float* to) const {
    if (is_transposed) std::swap(rows, columns);
    Convert(matrices + OffsetOf(index, rows, columns), {to},
            {rows.size, columns.size, columns.extent, columns.size});
  }

  void RunPiece(Inputs inputs, void* output, int64_t index, Side m, Side n, void* workspace) const {
    float* const sum = sum_.In(workspace);
    const std::array<const void*, 3> reads = {a_.In(workspace), b_.In(workspace), sum};
    const std::array<void*, 1> writes = {sum};
    if (has_addend_) Widen({inputs[2], result_}, index, m, n, /*is_transposed=*/false, sum);
    ForPieces(gemm_.k, [&](Side k) {
      Widen({inputs[0], gemm_.dtype}, index, m, k, gemm_.transpose_a, a_.In(workspace));
      Widen({inputs[1], gemm_.dtype}, index, k, n, gemm_.transpose_b, b_.In(workspace));
      const int addends = has_addend_ || k.first > 0 ? 1 : 0;
      products_.at({m.size, n.size, k.size})[addends]->Run(Inputs(reads).first(2 + addends), writes,
                                                           layout_.OfWorker(workspace, 1));
    });
    Convert({sum}, simd::Floats{output, result_} + OffsetOf(index, m, n),
            {m.size, n.size, n.size, n.extent});
  }

  Gemm gemm_;
  DType result_;
  bool has_addend_;
  int threads_;
  WorkspaceLayout layout_;  // The products' own workspace follows it.
  Slot<float> a_, b_, sum_;
  int64_t inner_bytes_ = 0;
  // For each size of piece, one that begins a sum and one that adds to it.
  std::map<std::array<int64_t, 3>, std::array<std::unique_ptr<Kernel>, 2>> products_;
};

}  // namespace

bool IsWidenedInPieces(const Gemm& gemm) {
  return std::min({gemm.m, gemm.n, gemm.k}) > 0 &&
         gemm.m * gemm.k + gemm.k * gemm.n + gemm.m * gemm.n > 3 * kMostSide * kMostSide;
}

std::unique_ptr<Kernel> PrepareWidenedGemm(const Gemm& gemm, DType result, bool has_addend,
                                           int threads) {
  return std::make_unique<WidenedGemm>(gemm, result, has_addend, threads);
}

}  // namespace partita::cpu
