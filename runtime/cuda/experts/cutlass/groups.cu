// The kernels are put together as in CUTLASS's example 57_hopper_grouped_gemm, in its variant whose
// sizes are not known on the host.

// clang-format off: CUTLASS's headers need these two before them.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
// clang-format on

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <stdexcept>
#include <string>

#include "runtime/cuda/experts/cutlass/groups.h"

namespace partita::cuda {
namespace {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Factor = cutlass::bfloat16_t;
using Sizes = cute::Shape<int32_t, int32_t, int32_t>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

template <typename T>
constexpr int kAlignmentOf = 16 / sizeof(T);

// Two teams of warps share a large tile. PyTorch's grouped_mm has the same one.
struct SharedTiles {
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

// One team stores a tile while the other multiplies. That suits results in float32, and a weight's
// gradient, whose sums are short.
struct AlternatingTiles {
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

template <typename Schedule, typename Result>
using EpilogueOf = typename cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename Schedule::Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, Result, RowMajor*,
    kAlignmentOf<Result>, Result, RowMajor*, kAlignmentOf<Result>, typename Schedule::Epilogue,
    cutlass::epilogue::fusion::LinearCombination<Result, float>>::CollectiveOp;

// The layouts are those of a as [m,k], and of b as [k,n].
template <typename Schedule, typename LayoutOfA, typename LayoutOfB, typename Epilogue>
using MainloopOf = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Factor, LayoutOfA*, kAlignmentOf<Factor>,
    Factor, LayoutOfB*, kAlignmentOf<Factor>, float, typename Schedule::Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
    typename Schedule::Mainloop>::CollectiveOp;

// A stride's other members are constants, which take no room.
template <typename Stride>
Stride* AsStrides(int64_t* pitches) {
  static_assert(sizeof(Stride) == sizeof(int64_t));
  return reinterpret_cast<Stride*>(pitches);
}

Sizes* AsSizes(GroupSizes* sizes) {
  constexpr GroupSizes kProbe = __builtin_bit_cast(GroupSizes, Sizes(1, 2, 3));
  static_assert(kProbe.m == 1 && kProbe.n == 2 && kProbe.k == 3);
  return reinterpret_cast<Sizes*>(sizes);
}

void Expect(cutlass::Status status, const std::string& doing) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error("CUTLASS failed while " + doing +
                           " the experts' products: " + cutlassGetStatusString(status));
}

template <typename Schedule, typename LayoutOfA, typename LayoutOfB, typename Result>
void Launch(cudaStream_t stream, const CutlassGroups& call) {
  using Epilogue = EpilogueOf<Schedule, Result>;
  using Mainloop = MainloopOf<Schedule, LayoutOfA, LayoutOfB, Epilogue>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Sizes>,
                                                      Mainloop, Epilogue>;
  using Product = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  static_assert(Kernel::SharedStorageSize <= 227 << 10, "the most that a block can have");
  static_assert(Mainloop::DispatchPolicy::Stages >= 4, "fewer would not hide the loads");

  const GroupTables& tables = call.tables;
  typename Product::Arguments arguments = {
      cutlass::gemm::GemmUniversalMode::kGrouped,
      {call.groups, AsSizes(tables.sizes), /*host_problem_shapes=*/nullptr},
      {reinterpret_cast<const Factor**>(tables.a),
       AsStrides<typename Kernel::InternalStrideA>(tables.a_pitches),
       reinterpret_cast<const Factor**>(tables.b),
       AsStrides<typename Kernel::InternalStrideB>(tables.b_pitches)},
      {{},
       reinterpret_cast<const Result**>(tables.c),
       AsStrides<typename Kernel::InternalStrideC>(tables.d_pitches),
       reinterpret_cast<Result**>(tables.d),
       AsStrides<typename Kernel::InternalStrideD>(tables.d_pitches)}};
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = call.has_addend ? 1 : 0;
  arguments.hw_info.sm_count = call.multiprocessors;

  if (Product::get_workspace_size(arguments) > CutlassGroups::kScratchBytes)
    Expect(cutlass::Status::kErrorMemoryAllocation, "finding room for");
  Product product;
  Expect(Product::can_implement(arguments), "checking");
  Expect(product.initialize(arguments, call.scratch, stream), "preparing");
  Expect(product.run(stream), "starting");
}

}  // namespace

void LaunchCutlassGroups(cudaStream_t stream, const CutlassGroups& call) {
  if (call.form == GroupForm::kByTranspose)
    return Launch<SharedTiles, RowMajor, ColumnMajor, Factor>(stream, call);
  if (call.form == GroupForm::kPlain && call.wide)
    return Launch<AlternatingTiles, RowMajor, RowMajor, float>(stream, call);
  if (call.form == GroupForm::kPlain)
    return Launch<SharedTiles, RowMajor, RowMajor, Factor>(stream, call);
  if (call.wide) return Launch<AlternatingTiles, ColumnMajor, RowMajor, float>(stream, call);
  Launch<AlternatingTiles, ColumnMajor, RowMajor, Factor>(stream, call);
}

}  // namespace partita::cuda
