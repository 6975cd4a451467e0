// Stands in for cuDNN's attention, at partita's own interface to it. It follows the strides that it
// is given, and refuses what is not aligned or not finite.
#include "runtime/cuda/dnn_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "graph/array.h"
#include "graph/error.h"
#include "tests/runtime/cuda/simulator/node.h"

namespace partita::cuda {
namespace {

constexpr int64_t kAttentionWorkspaceBytes = 1024;
constexpr int64_t kWidestHead = 128;

// An operand in double precision. Dimensions of extent 1 broadcast.
class Rows {
 public:
  Rows(const DnnAttentionShape::View& view, DType dtype, const void* data, bool is_input)
      : view_(view), dtype_(dtype), data_(static_cast<std::byte*>(const_cast<void*>(data))) {
    if (data == nullptr) return;
    PARTITA_CHECK(reinterpret_cast<uintptr_t>(data) % 16 == 0 && view.strides[3] == 1);
    PARTITA_CHECK(view.strides[2] % 8 == 0 || view.strides[2] == view.extents[3]);
    values_.resize(NumElements(view.extents));
    if (!is_input) return;
    ForEachRow([&](std::byte* stored, std::span<double> row) {
      ConvertElements(stored, dtype_, row.data(), DType::kFloat64, row.size());
    });
  }

  std::span<double> operator()(int64_t item, int64_t head, int64_t row) {
    const auto [items, heads, rows, columns] = view_.extents;
    const int64_t index = (item % items * heads + head % heads) * rows + row % rows;
    return values_.empty() ? std::span<double>()
                           : std::span(values_).subspan(index * columns, columns);
  }

  void Write() {
    if (data_ == nullptr) return;
    ForEachRow([&](std::byte* stored, std::span<double> row) {
      ConvertElements(row.data(), DType::kFloat64, stored, dtype_, row.size());
    });
  }

 private:
  template <typename Visitor>
  void ForEachRow(const Visitor& visit) {
    const Shape outer(view_.extents.begin(), view_.extents.end() - 1);
    Shape at(3);
    do {
      const int64_t offset = std::inner_product(at.begin(), at.end(), view_.strides.begin(), 0L);
      visit(data_ + offset * SizeOf(dtype_), (*this)(at[0], at[1], at[2]));
    } while (NextIndex(at, outer));
  }

  DnnAttentionShape::View view_;
  DType dtype_;
  std::byte* data_;
  std::vector<double> values_;
};

double Dot(std::span<double> a, std::span<double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void AddScaled(std::span<double> total, double factor, std::span<double> x) {
  for (size_t i = 0; i < total.size(); ++i) total[i] += factor * x[i];
}

void Attend(const DnnAttentionShape& shape, const DnnAttentionOperands& at) {
  std::memset(at.workspace, 0xFF, kAttentionWorkspaceBytes);
  const auto [batch, heads, queries, width] = shape.q.extents;
  const int64_t keys = shape.k.extents[2];
  const DnnAttentionShape::View of_bias =
      shape.bias.value_or(DnnAttentionShape::View{{1, 1, 1, 1}});
  Rows q(shape.q, shape.dtype, at.q, true), dq(shape.q, shape.dtype, at.dq, false);
  Rows k(shape.k, shape.dtype, at.k, true), dk(shape.k, shape.dtype, at.dk, false);
  Rows v(shape.v, shape.dtype, at.v, true), dv(shape.v, shape.dtype, at.dv, false);
  Rows bias(of_bias, shape.dtype, at.bias, true), dbias(of_bias, shape.dtype, at.dbias, false);
  Rows out(shape.out, shape.dtype, at.out, shape.backward);
  Rows dout(shape.out, shape.dtype, at.dout, true);
  PARTITA_CHECK(shape.has_lengths || keys % 128 == 0);
  PARTITA_CHECK(!shape.bias_gradient || of_bias.strides[2] == keys);
  PARTITA_CHECK(!shape.bias || of_bias.extents[3] == keys);
  // On an H100, cuDNN 9.19's gradient does not broadcast a bias over the queries.
  PARTITA_CHECK(!shape.bias || !shape.backward || of_bias.extents[2] == queries);
  // A window lies along the diagonal that ends at the bottom right.
  PARTITA_CHECK(shape.window == 0 || shape.causal_offset == keys - queries);

  for (int64_t row = 0; row < batch * heads * queries; ++row) {
    const int64_t b = row / queries / heads;
    const int64_t h = row / queries % heads;
    const int64_t i = row % queries;
    const int64_t g = h / (heads / shape.k.extents[1]);
    PARTITA_CHECK(!shape.has_lengths ||
                  (at.query_lengths[b] == queries && at.key_lengths[b] == keys));
    std::vector<double> scores(std::min<int64_t>(keys, i + shape.causal_offset.value_or(keys) + 1));
    const int64_t hidden = shape.window > 0 ? std::max(std::ssize(scores) - shape.window, 0L) : 0;
    std::fill_n(scores.begin(), hidden, -INFINITY);
    for (size_t j = hidden; j < scores.size(); ++j) {
      scores[j] = shape.scale * Dot(q(b, h, i), k(b, g, j)) + (shape.bias ? bias(b, h, i)[j] : 0);
      PARTITA_CHECK(!(scores[j] < -1e38));
    }
    double lse = at.stats[row];
    if (!shape.backward) {
      const double most = std::ranges::max(scores);
      double sum = 0;
      for (const double score : scores) sum += std::exp(score - most);
      const_cast<float*>(at.stats)[row] = lse = most + std::log(sum);
    }
    const double mean = shape.backward ? Dot(dout(b, h, i), out(b, h, i)) : 0;
    for (size_t j = 0; j < scores.size(); ++j) {
      const double probability = std::exp(scores[j] - lse);
      if (!shape.backward) {
        AddScaled(out(b, h, i), probability, v(b, g, j));
        continue;
      }
      const double dscore = probability * (Dot(dout(b, h, i), v(b, g, j)) - mean);
      AddScaled(dq(b, h, i), dscore * shape.scale, k(b, g, j));
      AddScaled(dk(b, g, j), dscore * shape.scale, q(b, h, i));
      AddScaled(dv(b, g, j), probability, dout(b, h, i));
      if (shape.bias_gradient) dbias(b, h, i)[j] += dscore;
    }
  }
  if (!shape.backward) out.Write();
  for (Rows* gradient : {&dq, &dk, &dv, &dbias}) gradient->Write();
}

}  // namespace

struct DnnAttention::Graph {
  cudnnHandle_t handle;
  DnnAttentionShape shape;
};

// As on Ampere, only the backward pass minds wide heads.
DnnAttention::DnnAttention(const DnnTarget& target, const DnnAttentionShape& shape)
    : graph_(std::make_unique<Graph>(target.handle, shape)) {
  if (shape.backward && shape.q.extents[3] > kWidestHead) refusal_ = "the heads are too wide";
  if (shape.window > 0 && shape.q.extents[2] > shape.k.extents[2]) {
    refusal_ = "a window needs as many keys as queries";
  }
  if (shape.window > 0 && shape.causal_offset != 0 && shape.bias) {
    refusal_ = "a mask from the bottom right takes no bias";
  }
}

DnnAttention::~DnnAttention() = default;

void DnnAttention::Build() {}

int64_t DnnAttention::WorkspaceBytes() const { return kAttentionWorkspaceBytes; }

void DnnAttention::Run(const DnnAttentionOperands& operands) const {
  cudaStream_t stream = nullptr;
  cudnnGetStream(graph_->handle, &stream);
  simulator::Enqueue(stream, [shape = graph_->shape, operands] { Attend(shape, operands); });
}

}  // namespace partita::cuda
