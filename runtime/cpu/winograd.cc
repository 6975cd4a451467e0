// An image is cut into patches of 4x4 outputs. Transformed, a band of patches meets the filters in
// 36 matrix products, which take a quarter of the multiplications that the convolution would.

#include "runtime/cpu/winograd.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "graph/arithmetic.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/winograd.h"

namespace partita::cpu {
namespace {

using simd::kInputSide;
using simd::kOutputSide;
using simd::kPanelColumns;
using simd::kPoints;
using simd::kTaps;

constexpr int64_t kBandPatches = 36;
constexpr int64_t kGradientBandPatches = 48;
// The last transform magnifies rounding errors, which are smaller in a sum of short sums.
constexpr int64_t kMostDepth = 64;
// How many filters a task transforms and keeps.
constexpr int64_t kTaskFilters = int64_t{128} * 128;
constexpr int64_t kGradientChannels = 128;
// The weight's gradient adds up in parts of at least this many patches, by its shape alone.
constexpr int64_t kLeastPartPatches = 256;
constexpr int64_t kWantedTasks = 32;

// The patches of one side of a convolution, numbered through the whole batch.
class Patches {
 public:
  // The first starts at (-top, -left) of `image`, and there are enough to cover `outputs`.
  Patches(const Shape& image, const Shape& outputs, int64_t top = 0, int64_t left = 0)
      : image_(image),
        down_(CeilDiv(outputs[1], kOutputSide)),
        across_(CeilDiv(outputs[2], kOutputSide)),
        top_(top),
        left_(left) {}

  int64_t count() const { return image_[0] * down_ * across_; }
  int64_t channels() const { return image_[3]; }

  // From `channel` on. Positions outside the image get `outside`.
  template <int kSide>
  simd::Square<kSide> At(const void* data, int64_t patch, int64_t channel, float* outside) const {
    const int64_t height = image_[1];
    const int64_t width = image_[2];
    const int64_t top = patch / across_ % down_ * kOutputSide - top_;
    const int64_t left = patch % across_ * kOutputSide - left_;
    float* const image = static_cast<float*>(const_cast<void*>(data)) +
                         patch / (across_ * down_) * height * width * channels() + channel;
    simd::Square<kSide> square;
    square.next = kOutputSide * channels();
    auto position = square.positions.begin();
    for (int64_t y = top; y < top + kSide; ++y) {
      for (int64_t x = left; x < left + kSide; ++x) {
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        *position++ = inside ? image + (y * width + x) * channels() : outside;
      }
    }
    return square;
  }

 private:
  Shape image_;
  int64_t down_, across_, top_, left_;
};

// A matrix for each point, in one worker's workspace.
class PointMatrices {
 public:
  PointMatrices(WorkspaceLayout& layout, int64_t rows, int64_t columns)
      : columns_(columns),
        point_stride_(simd::SpreadStride(rows * columns)),
        slot_(layout.Add<float>(kPoints * point_stride_)) {}

  simd::Tile Matrix(void* mine, int point) const {
    return {slot_.In(mine) + point * point_stride_, columns_};
  }
  // The same row of each.
  simd::Tile Rows(void* mine, int64_t row) const {
    return {slot_.In(mine) + row * columns_, point_stride_};
  }

 private:
  int64_t columns_;
  int64_t point_stride_;
  Slot<float> slot_;
};

int64_t CostOfTask(const Convolution& convolution, int64_t tasks) {
  return NumElements(convolution.y) * convolution.w[1] / 4 / tasks;
}

// The forward pass, or the input's gradient: that is a convolution too, by the reversed filters. A
// task has some of the result's channels and some of the patches.
class ImageKernel final : public Kernel {
 public:
  ImageKernel(const Convolution& c, int threads)
      : reversed_(c.pass == Convolution::kInputGradient),
        from_(reversed_ ? Patches(c.y, c.x, 2 - c.window.Ints("pads_before")[0],
                                  2 - c.window.Ints("pads_before")[1])
                        : Patches(c.x, c.y, c.window.Ints("pads_before")[0],
                                  c.window.Ints("pads_before")[1])),
        to_(reversed_ ? Patches(c.x, c.x) : Patches(c.y, c.y)),
        chunk_(RoundUp(std::min(to_.channels(), kTaskFilters / from_.channels()), kPanelColumns)),
        chunks_(CeilDiv(to_.channels(), chunk_)),
        parts_(std::min(threads / std::gcd<int64_t>(threads, chunks_),
                        CeilDiv(to_.count(), kBandPatches))),
        parallel_(threads, chunks_ * parts_, CostOfTask(c, chunks_ * parts_)),
        filters_(layout_, from_.channels() * chunk_ / kPanelColumns, kPanelColumns),
        inputs_(layout_, kBandPatches, from_.channels()),
        outputs_(layout_, kBandPatches, chunk_),
        zeros_(layout_.Add<float>(from_.channels())),
        discarded_(layout_.Add<float>(chunk_)) {}

  int64_t WorkspaceBytes() const override { return parallel_.workers() * layout_.bytes(); }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    parallel_.ForShares([&](int64_t task, int worker) {
      void* const mine = layout_.OfWorker(workspace, worker);
      const int64_t first = task % chunks_ * chunk_;
      const int64_t width = std::min(chunk_, to_.channels() - first);
      const int64_t depth = from_.channels();
      TransformFilters(static_cast<const float*>(inputs[1]), first, width, mine);
      std::fill_n(zeros_.In(mine), depth, 0.0F);
      const int64_t end = to_.count() * (task / chunks_ + 1) / parts_;
      for (int64_t band = to_.count() * (task / chunks_) / parts_; band < end;
           band += kBandPatches) {
        const int64_t size = std::min(kBandPatches, end - band);
        for (int64_t i = 0; i < size; ++i) {
          simd::InputToPoints(from_.At<kInputSide>(inputs[0], band + i, 0, zeros_.In(mine)),
                              inputs_.Rows(mine, i), depth);
        }
        for (int point = 0; point < kPoints; ++point) {
          const simd::Tile sums = outputs_.Matrix(mine, point);
          for (int64_t done = 0; done < depth; done += kMostDepth) {
            simd::Multiply({.a = inputs_.Matrix(mine, point).From(0, done),
                            .b = filters_.Matrix(mine, point).From(done),
                            .c = sums,
                            .m = size,
                            .n = width,
                            .k = std::min(kMostDepth, depth - done),
                            .panel_stride = depth * kPanelColumns,
                            .addend = done == 0 ? simd::Tile() : sums});
          }
        }
        for (int64_t i = 0; i < size; ++i) {
          simd::PointsToOutput(
              outputs_.Rows(mine, i),
              to_.At<kOutputSide>(outputs[0], band + i, first, discarded_.In(mine)), width);
        }
      }
    });
  }

 private:
  void TransformFilters(const float* weight, int64_t first, int64_t width, void* mine) const {
    const int64_t depth = from_.channels();
    const int64_t from_stride = reversed_ ? to_.channels() * kTaps : kTaps;
    const int64_t to_stride = reversed_ ? kTaps : depth * kTaps;
    for (int64_t column = 0; column < width; column += kPanelColumns) {
      for (int64_t row = 0; row < depth; ++row) {
        simd::FiltersToPoints(
            {weight + row * from_stride + (first + column) * to_stride, to_stride}, reversed_,
            filters_.Rows(mine, column / kPanelColumns * depth + row),
            std::min(kPanelColumns, width - column));
      }
    }
  }

  bool reversed_;
  Patches from_, to_;
  int64_t chunk_;
  int64_t chunks_;
  int64_t parts_;
  Parallel parallel_;
  WorkspaceLayout layout_;
  PointMatrices filters_, inputs_, outputs_;
  Slot<float> zeros_, discarded_;
};

// A task has some of x's channels, some of y's, and a part of the patches.
class WeightKernel final : public Kernel {
 public:
  WeightKernel(const Convolution& c, int threads)
      : x_(c.x, c.y, c.window.Ints("pads_before")[0], c.window.Ints("pads_before")[1]),
        y_(c.y, c.y),
        x_chunk_(std::min(kGradientChannels, x_.channels())),
        y_chunk_(std::min(kGradientChannels, y_.channels())),
        x_chunks_(CeilDiv(x_.channels(), x_chunk_)),
        chunks_(x_chunks_ * CeilDiv(y_.channels(), y_chunk_)),
        parts_(std::bit_floor<uint64_t>(std::clamp<int64_t>(y_.count() / kLeastPartPatches, 1,
                                                            CeilDiv(kWantedTasks, chunks_)))),
        size_(NumElements(c.w)),
        products_(threads, chunks_ * parts_, CostOfTask(c, chunks_ * parts_)),
        sums_(threads, size_, parts_ - 1),
        xs_(layout_, kGradientBandPatches, x_chunk_),
        ys_(layout_, kGradientBandPatches, y_chunk_),
        filters_(layout_, y_chunk_, x_chunk_),
        zeros_(layout_.Add<float>(kGradientChannels)) {}

  int64_t WorkspaceBytes() const override {
    return products_.workers() * layout_.bytes() + (parts_ - 1) * size_ * sizeof(float);
  }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    auto* const total = static_cast<float*>(outputs[0]);
    auto* const partial = static_cast<float*>(layout_.OfWorker(workspace, products_.workers()));
    products_.ForShares([&](int64_t task, int worker) {
      const int64_t part = task / chunks_;
      SumPart(inputs, part, task % chunks_, part == 0 ? total : partial + (part - 1) * size_,
              layout_.OfWorker(workspace, worker));
    });
    if (parts_ == 1) return;
    sums_.ForRanges([&](int64_t begin, int64_t end) {
      simd::FoldEach(simd::Fold::kSum, {{partial + begin}}, total + begin, end - begin, parts_ - 1,
                     size_);
    });
  }

 private:
  void SumPart(Inputs inputs, int64_t part, int64_t chunk, float* gradient, void* mine) const {
    const int64_t x_first = chunk % x_chunks_ * x_chunk_;
    const int64_t y_first = chunk / x_chunks_ * y_chunk_;
    const int64_t columns = std::min(x_chunk_, x_.channels() - x_first);
    const int64_t rows = std::min(y_chunk_, y_.channels() - y_first);
    float* const zeros = zeros_.In(mine);
    std::fill_n(zeros, kGradientChannels, 0.0F);
    const int64_t begin = y_.count() * part / parts_;
    const int64_t end = y_.count() * (part + 1) / parts_;
    for (int64_t band = begin; band < end; band += kGradientBandPatches) {
      const int64_t size = std::min(kGradientBandPatches, end - band);
      for (int64_t i = 0; i < size; ++i) {
        simd::OutputToPoints(y_.At<kOutputSide>(inputs[0], band + i, y_first, zeros),
                             ys_.Rows(mine, i), rows);
        simd::InputToPoints(x_.At<kInputSide>(inputs[1], band + i, x_first, zeros),
                            xs_.Rows(mine, i), columns);
      }
      for (int point = 0; point < kPoints; ++point) {
        const simd::Tile sums = filters_.Matrix(mine, point);
        simd::Multiply({.a = ys_.Matrix(mine, point),
                        .b = xs_.Matrix(mine, point),
                        .c = sums,
                        .m = rows,
                        .n = columns,
                        .k = size,
                        .transpose_a = true,
                        .addend = band == begin ? simd::Tile() : sums});
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      simd::PointsToFilters(filters_.Rows(mine, row),
                            {gradient + ((y_first + row) * x_.channels() + x_first) * kTaps, kTaps},
                            columns);
    }
  }

  Patches x_, y_;
  int64_t x_chunk_, y_chunk_;
  int64_t x_chunks_;
  int64_t chunks_;
  int64_t parts_;
  int64_t size_;
  Parallel products_, sums_;
  WorkspaceLayout layout_;
  PointMatrices xs_, ys_, filters_;
  Slot<float> zeros_;
};

}  // namespace

bool SuitsWinograd(const Convolution& convolution) {
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kMostChannels = 1024;
  constexpr int64_t kLeastPatches = 24;
  const auto& [pass, dtype, x, w, y, window] = convolution;
  const Shape ones = {1, 1};
  if (dtype != DType::kFloat32 || w != Shape{y.back(), x.back(), 3, 3} ||
      window.Ints("strides") != ones || window.Ints("dilations") != ones) {
    return false;
  }
  const auto fits = [](int64_t channels) {
    return channels >= kLeastChannels && channels <= kMostChannels &&
           channels % simd::kMaxLanes == 0;
  };
  // Enough patches to repay the filters' transform, and more than half of each inside the image.
  const int64_t patches = Patches(y, y).count();
  return fits(w[0]) && fits(w[1]) && std::min(x[1], x[2]) >= 3 && patches >= kLeastPatches &&
         2 * y[0] * y[1] * y[2] > patches * kOutputSide * kOutputSide;
}

std::unique_ptr<Kernel> PrepareWinograd(const Convolution& convolution, int threads) {
  if (convolution.pass == Convolution::kWeightGradient) {
    return std::make_unique<WeightKernel>(convolution, threads);
  }
  return std::make_unique<ImageKernel>(convolution, threads);
}

}  // namespace partita::cpu
