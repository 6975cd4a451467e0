// The blocking is Goto and van de Geijn's ("Anatomy of High-Performance Matrix Multiplication"),
// turned for rows: a packed block of b stays in the second-level cache while a's rows pass by.

#include "runtime/cpu/gemm.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "graph/arithmetic.h"
#include "runtime/cpu/panels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/product.h"

namespace partita::cpu {
namespace {

using simd::kPanelColumns;

constexpr int64_t kMostRows = 1056;
// With few results, operands take as long to fetch as to multiply. Thin blocks overlap the two.
constexpr int64_t kThinDepth = 64;
constexpr int64_t kLeastPartDepth = 512;
// The rows of a that are packed, or activated, at once: whole panels and whole vectors.
constexpr int64_t kStripRows = 48;
// A transposed a, or a plain b, with rows up to this long is read where it lies.
constexpr int64_t kMostUnpackedStride = 256;
// So is one that meets at most so many rows or columns of the other, too few to repay its packing.
constexpr int64_t kMostUsesUnpacked = 32;
constexpr int64_t kMostSplitOutputs = int64_t{256} * 256;
constexpr int64_t kMostDepthParts = 32;

// A panel's rows of a stay in the first-level cache while b passes through it. That cache is
// smaller on the processors that have narrow panels.
int64_t MostDepth() { return simd::NativePanelColumns() < kPanelColumns ? 384 : 1024; }

// Extents or positions along m, n and k.
struct Box {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
};

// A long sum with few results is cut into parts, by its shape alone.
int64_t DepthPartsOf(const Gemm& gemm, const Epilogue& epilogue) {
  if (epilogue.activation != nullptr || gemm.batch * gemm.m * gemm.n > kMostSplitOutputs) return 1;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(gemm.k / kLeastPartDepth, 1, kMostDepthParts));
}

// The task that keeps the slowest thread busy least, counting what it reads and packs.
Box TaskOf(const Gemm& gemm, int64_t depth_parts, int threads) {
  // In multiply-adds, for each element.
  constexpr double kPacking = 12;
  const double a_cost = gemm.transpose_a ? kPacking : kPacking / 2;
  Box best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t down = 1; down <= threads; ++down) {
    for (int64_t across = 1; down * across <= threads; ++across) {
      const Box task{RoundUp(CeilDiv(gemm.m, down), 2),
                     RoundUp(CeilDiv(gemm.n, across), kPanelColumns), CeilDiv(gemm.k, depth_parts)};
      const int64_t tasks =
          gemm.batch * depth_parts * CeilDiv(gemm.m, task.rows) * CeilDiv(gemm.n, task.columns);
      const double columns = std::min(task.columns, gemm.n);
      const double cost =
          CeilDiv(tasks, threads) *
          (task.rows * (columns + a_cost) + columns * kPacking * CeilDiv(task.rows, kMostRows));
      if (cost >= least) continue;
      least = cost;
      best = task;
    }
  }
  return best;
}

bool HasThinBlocks(const Gemm& gemm) {
  return gemm.transpose_a && gemm.m * gemm.n <= kMostSplitOutputs;
}

bool PacksA(const Gemm& gemm) {
  if (HasThinBlocks(gemm) && gemm.n <= kMostUsesUnpacked) return false;
  return gemm.transpose_a && gemm.m > kMostUnpackedStride;
}

bool PacksB(const Gemm& gemm) {
  if (gemm.transpose_b || gemm.n % simd::kMaxLanes != 0) return true;
  if (HasThinBlocks(gemm) && gemm.m <= kMostUsesUnpacked) return false;
  return gemm.n > kMostUnpackedStride;
}

Box BlockOf(const Gemm& gemm, const Box& task) {
  const int64_t depth =
      EvenPiece(task.depth, HasThinBlocks(gemm) ? kThinDepth : MostDepth(), simd::kMaxLanes);
  return {EvenPiece(task.rows, kMostRows, kStripRows), BlockColumns(task.columns, depth), depth};
}

class BlockedGemm final : public Kernel {
 public:
  BlockedGemm(const Gemm& gemm, const Epilogue& epilogue, int threads)
      : gemm_(gemm),
        epilogue_(epilogue),
        task_(TaskOf(gemm, DepthPartsOf(gemm, epilogue), threads)),
        tasks_{CeilDiv(gemm.m, task_.rows), CeilDiv(gemm.n, task_.columns),
               CeilDiv(gemm.k, task_.depth)},
        block_(BlockOf(gemm, task_)),
        packs_a_(PacksA(gemm)),
        packs_b_(PacksB(gemm)),
        results_(gemm.batch * gemm.m * gemm.n),
        products_(threads, gemm.batch * tasks_.rows * tasks_.columns * tasks_.depth,
                  std::max<int64_t>(task_.rows * task_.columns * task_.depth / 16, 64)),
        sums_(threads, results_, tasks_.depth - 1),
        packed_a_(
            layout_.Add<float>(packs_a_ ? block_.rows * simd::SpreadStride(block_.depth) : 0)),
        packed_b_(layout_.Add<float>(packs_b_ ? block_.depth * block_.columns : 0)) {}

  int64_t WorkspaceBytes() const override {
    return products_.workers() * layout_.bytes() + (tasks_.depth - 1) * results_ * sizeof(float);
  }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    auto* const partial = static_cast<float*>(layout_.OfWorker(workspace, products_.workers()));
    products_.ForShares([&](int64_t task, int worker) {
      const int64_t sheet = task / tasks_.columns / tasks_.rows;
      const int64_t part = sheet % tasks_.depth;
      const Box first{task / tasks_.columns % tasks_.rows * task_.rows,
                      task % tasks_.columns * task_.columns, part * task_.depth};
      float* const own_sums = part == 0 ? nullptr : partial + (part - 1) * results_;
      RunTask(OperandsOf(inputs, outputs, sheet / tasks_.depth, own_sums), first,
              layout_.OfWorker(workspace, worker));
    });
    if (tasks_.depth == 1) return;
    sums_.ForRanges([&](int64_t begin, int64_t end) {
      float* const total = static_cast<float*>(outputs[0]) + begin;
      for (int64_t part = 1; part < tasks_.depth; ++part) {
        const simd::Source terms[] = {{{total}}, {{partial + (part - 1) * results_ + begin}}};
        simd::MapOf(ScalarOp::kAdd)(terms, {total}, end - begin);
      }
    });
  }

 private:
  // The matrices of one product of the batch.
  struct Operands {
    simd::ConstTile a, b;
    simd::Tile sum, result;
    simd::ConstTile addend, saved;
    const float* bias = nullptr;
  };

  // A later part of a split sum goes to `own_sums`, with no epilogue.
  Operands OperandsOf(Inputs inputs, Outputs outputs, int64_t index, float* own_sums) const {
    const auto [dtype, batch, m, n, k, transpose_a, transpose_b] = gemm_;
    const auto in = [&](const void* data, int64_t size, int64_t stride) {
      return simd::ConstTile(static_cast<const float*>(data) + index * size, stride);
    };
    const auto out = [&](void* data) {
      return simd::Tile{static_cast<float*>(data) + index * m * n, n};
    };
    Operands operands{in(inputs[0], m * k, transpose_a ? m : k),
                      in(inputs[1], k * n, transpose_b ? k : n),
                      out(own_sums != nullptr ? own_sums : outputs.back()), out(outputs[0])};
    if (own_sums != nullptr) return operands;
    if (epilogue_.has_bias) operands.bias = static_cast<const float*>(inputs[2]);
    if (std::ssize(inputs) > (epilogue_.has_bias ? 3 : 2)) {
      (epilogue_.has_addend ? operands.addend : operands.saved) = in(inputs.back(), m * n, n);
    }
    return operands;
  }

  // One block of a task.
  struct Stage {
    Box at;
    Box size;
    bool starts_sum;
    bool starts_a;  // No earlier block had these rows and this depth.
  };

  void RunTask(const Operands& operands, const Box& first, void* mine) const {
    const Box end{std::min(gemm_.m, first.rows + task_.rows),
                  std::min(gemm_.n, first.columns + task_.columns),
                  std::min(gemm_.k, first.depth + task_.depth)};
    const auto stage_at = [&](Box at) {
      if (at.columns >= end.columns) at = {at.rows, first.columns, at.depth + block_.depth};
      if (at.depth >= end.depth) at = {at.rows + block_.rows, at.columns, first.depth};
      return Stage{.at = at,
                   .size = {std::clamp<int64_t>(end.rows - at.rows, 0, block_.rows),
                            std::min(block_.columns, end.columns - at.columns),
                            std::min(block_.depth, end.depth - at.depth)},
                   .starts_sum = at.depth == first.depth,
                   .starts_a = at.columns == first.columns};
    };
    for (Stage stage = stage_at(first); stage.size.rows > 0;) {
      const Stage next =
          stage_at({stage.at.rows, stage.at.columns + block_.columns, stage.at.depth});
      RunStage(operands, stage, next, mine);
      stage = next;
    }
  }

  void RunStage(const Operands& operands, const Stage& stage, const Stage& next, void* mine) const {
    const Box& at = stage.at;
    const Box& size = stage.size;
    const int64_t row_work = size.columns * size.depth;
    const bool turns_a = gemm_.transpose_a && !packs_a_;
    simd::Lookahead ahead[2];  // Of b and of a.
    if (next.size.rows > 0) {
      ahead[0] = SourceOfB(operands, next, size.rows * row_work);
      if (turns_a) {
        ahead[1] = {SourceOfA(operands, next.at), next.size.depth, next.size.rows,
                    size.rows * row_work};
      }
    }
    simd::ConstTile b = SourceOfB(operands, stage, 1).rest;
    if (packs_b_) {
      PackPanels({{b.data}, b.stride, gemm_.transpose_b}, size.depth, size.columns,
                 packed_b_.In(mine));
      b = {packed_b_.In(mine), panel_};
    }
    for (int64_t done = 0; done < size.rows; done += kStripRows) {
      const int64_t row = at.rows + done;
      simd::Product product{.a = SourceOfA(operands, {row, at.columns, at.depth}),
                            .b = b,
                            .c = operands.sum.From(row, at.columns),
                            .m = std::min(kStripRows, size.rows - done),
                            .n = size.columns,
                            .k = size.depth,
                            .transpose_a = turns_a,
                            .panel_stride = (packs_b_ ? size.depth : 1) * panel_,
                            .lookaheads = ahead,
                            .has_native_panels = true};
      if (packs_a_) {
        const simd::Tile strip =
            simd::Tile{packed_a_.In(mine), simd::SpreadStride(block_.depth)}.From(done);
        if (stage.starts_a) {
          simd::TransposeBits(product.a.data, strip.data,
                              {size.depth, product.m, gemm_.m, strip.stride}, sizeof(float));
          ahead[1] = {product.a.From(0, kStripRows), size.depth, kStripRows, kStripRows * row_work};
        }
        product.a = strip;
      }
      if (!stage.starts_sum) {
        product.addend = product.c;
      } else {
        if (operands.addend.data != nullptr) product.addend = operands.addend.From(row, at.columns);
        if (operands.bias != nullptr) product.bias = operands.bias + at.columns;
      }
      const bool activates = epilogue_.activation != nullptr && at.depth + size.depth == gemm_.k;
      if (activates && !gemm_.transpose_a) {
        const simd::ConstTile other =
            operands.saved.data != nullptr ? operands.saved : operands.result;
        ahead[1] = {other.From(row, at.columns), product.m, size.columns, product.m * row_work};
      }
      simd::Multiply(product);
      if (activates) Activate(operands, {row, at.columns}, {product.m, size.columns});
    }
  }

  simd::ConstTile SourceOfA(const Operands& operands, const Box& at) const {
    return gemm_.transpose_a ? operands.a.From(at.depth, at.rows)
                             : operands.a.From(at.rows, at.depth);
  }

  simd::Lookahead SourceOfB(const Operands& operands, const Stage& stage, int64_t work) const {
    const Box& at = stage.at;
    const Box& size = stage.size;
    if (gemm_.transpose_b) {
      return {operands.b.From(at.columns, at.depth), size.columns, size.depth, work};
    }
    return {operands.b.From(at.depth, at.columns), size.depth, size.columns, work};
  }

  void Activate(const Operands& operands, const Box& at, const Box& size) const {
    for (int64_t row = at.rows; row < at.rows + size.rows; ++row) {
      simd::Source sources[2] = {{{operands.sum.Row(row) + at.columns}}};
      if (operands.saved.data != nullptr) sources[1] = {{operands.saved.Row(row) + at.columns}};
      epilogue_.activation(sources, {operands.result.Row(row) + at.columns}, size.columns);
    }
  }

  const int64_t panel_ = simd::NativePanelColumns();
  Gemm gemm_;
  Epilogue epilogue_;
  Box task_;
  Box tasks_;  // How many there are along each dimension.
  Box block_;
  bool packs_a_, packs_b_;
  int64_t results_;
  Parallel products_, sums_;
  WorkspaceLayout layout_;
  Slot<float> packed_a_, packed_b_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareBlockedGemm(const Gemm& gemm, const Epilogue& epilogue,
                                           int threads) {
  return std::make_unique<BlockedGemm>(gemm, epilogue, threads);
}

}  // namespace partita::cpu
