#include "runtime/data/synthetic.h"

#include <algorithm>
#include <limits>
#include <random>

#include "ops_info/ops/philox.h"

namespace partita {
namespace {

// Far from the streams of dropout, which count up from 0 under the same seed.
constexpr uint64_t kFirstStream = 0x8000'0000;

// One row's random bits, for the standard distributions. It costs nothing to seed.
class RowEngine {
 public:
  using result_type = uint32_t;

  RowEngine(uint64_t seed, uint64_t stream, uint64_t row)
      : seed_(seed), stream_(kFirstStream + stream), row_(row) {}

  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return std::numeric_limits<result_type>::max(); }

  result_type operator()() {
    if (drawn_ % 4 == 0) words_ = RandomWords(seed_, drawn_ / 4, stream_, row_);
    return words_.word[drawn_++ % 4];
  }

 private:
  uint64_t seed_;
  uint64_t stream_;
  uint64_t row_;
  uint64_t drawn_ = 0;
  PhiloxWords words_{};
};

}  // namespace

void DrawRows(const DataField& field, uint64_t seed, uint64_t stream, std::span<const int64_t> rows,
              const Array& target) {
  const Array drawn(IsFloat(field.dtype) ? DType::kFloat32 : DType::kInt64, field.row_shape);
  const int64_t row_bytes = drawn.size() * SizeOf(field.dtype);
  for (size_t i = 0; i < rows.size(); ++i) {
    RowEngine engine(seed, stream, rows[i]);
    if (IsFloat(field.dtype)) {
      std::normal_distribution<float> normal;
      for (float& value : drawn.values<float>()) value = normal(engine);
    } else if (field.derived == DataField::Derived::kPosition) {
      std::ranges::copy(Ascending(drawn.size()), drawn.values<int64_t>().begin());
    } else if (field.derived == DataField::Derived::kDocumentStart) {
      std::ranges::fill(drawn.values<int64_t>(), 0);
    } else if (field.limit) {
      std::uniform_int_distribution<int64_t> uniform(0, *field.limit - 1);
      for (int64_t& value : drawn.values<int64_t>()) value = uniform(engine);
    } else {
      std::ranges::fill(drawn.values<int64_t>(), 1);
    }
    ConvertElements(drawn.data(), drawn.dtype(), target.data() + i * row_bytes, field.dtype,
                    drawn.size());
  }
}

}  // namespace partita
