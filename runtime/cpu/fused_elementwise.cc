// Interprets a Formula over tiles that stay in the cache, so each operand passes through memory
// once. A tile is a few whole rows, or a piece of one long row.

#include <algorithm>
#include <array>
#include <vector>

#include "graph/arithmetic.h"
#include "ops_info/fused/formula.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/map.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/random.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

using Kind = Formula::Instruction::Kind;

// A formula's tiles must all fit the first-level cache, beside the lines that are being fetched.
constexpr int64_t kTile = 512;
// Sums add up over bands of this many tiles, and then over the bands, in an order that no thread
// count changes.
constexpr int64_t kBandTiles = 32;
constexpr int kMostValues = Formula::kMostInputs + Formula::kMostInstructions;

// A function to or of bools, which the vectorised maps leave out.
using Test = void (*)(const float* a, const float* b, float* out, int64_t size);

template <ScalarOp kOp, bool kBinary>
void TestLoop(const float* a, const float* b, float* out, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    if constexpr (kBinary) {
      out[i] = ScalarFunction<kOp>()(a[i], b[i]) ? 1 : 0;
    } else {
      out[i] = ScalarFunction<kOp>()(a[i]) ? 1 : 0;
    }
  }
}

Test TestOf(ScalarOp op) {
#define PARTITA_UNARY(name) \
  case ScalarOp::k##name: return TestLoop<ScalarOp::k##name, false>;
#define PARTITA_BINARY(name) \
  case ScalarOp::k##name: return TestLoop<ScalarOp::k##name, true>;
  switch (op) {
    PARTITA_UNARY_TEST_OPS(PARTITA_UNARY)
    PARTITA_UNARY_BOOL_OPS(PARTITA_UNARY)
    PARTITA_COMPARISON_OPS(PARTITA_BINARY)
    PARTITA_BINARY_BOOL_OPS(PARTITA_BINARY)
    default: return nullptr;
  }
#undef PARTITA_UNARY
#undef PARTITA_BINARY
}

// What is settled before a formula runs.
struct Schedule {
  struct Input {
    DType dtype;
    Walk<1> rows;  // Where each row starts.
    bool by_column;
    bool contiguous;  // Within a tile.
  };

  struct Value {
    bool by_row = false;   // If not, it serves all tiles of the same columns.
    bool uniform = false;  // One number serves the tile.
    int place = 0;         // Its register.
    simd::Map map = nullptr;
  };

  explicit Schedule(const Call& call)
      : formula(FormulaOf(call.attributes)),
        rows(formula.rows()),
        tile_columns(std::min(formula.columns(), kTile)),
        tile_rows(std::min(rows, kTile / tile_columns)),
        chunks(CeilDiv(formula.columns(), tile_columns)),
        bands(CeilDiv(rows, tile_rows * kBandTiles)) {
    for (int i = 0; i < formula.inputs; ++i) AddInput(call.inputs[i]);
    for (const Formula::Instruction& instruction : formula.instructions) AddValue(instruction);
    AssignRegisters();
    const auto& results = formula.results;
    const auto last = std::ranges::find(results, values.size() - 1, &Formula::Result::value);
    if (last != results.end() && !last->summed && IsFloat(last->dtype) &&
        std::ranges::count(results, last->value, &Formula::Result::value) == 1 &&
        values.back().map != nullptr && values.back().by_row && !values.back().uniform) {
      direct = last - results.begin();
    }
  }

  void AddInput(const TensorType& type) {
    Shape strides = BroadcastStrides(type.shape, formula.shape);
    strides.pop_back();
    const bool dense = type.shape == formula.shape;
    const bool by_column = type.shape.back() == formula.columns();
    const bool by_row = dense || NumElements(type.shape) > type.shape.back();
    inputs.push_back({type.dtype,
                      Walk<1>({formula.shape.begin(), formula.shape.end() - 1}, {strides}),
                      by_column, dense || (by_column && tile_rows == 1)});
    values.push_back({by_row, !by_column && (!by_row || tile_rows == 1)});
  }

  void AddValue(const Formula::Instruction& instruction) {
    const bool drops = instruction.kind == Kind::kDropout;
    Value value{drops, !drops};
    for (const int operand : instruction.operands) {
      value.by_row |= values[operand].by_row;
      value.uniform &= values[operand].uniform;
    }
    if (instruction.kind == Kind::kScalar) value.map = simd::MapOf(instruction.op);
    values.push_back(value);
  }

  // Few registers keep a long formula in the first-level cache.
  void AssignRegisters() {
    std::vector<int> last_use(values.size());
    for (int v = formula.inputs; v < std::ssize(values); ++v) {
      for (const int operand : formula.instructions[v - formula.inputs].operands)
        last_use[operand] = v;
    }
    for (const Formula::Result& result : formula.results) last_use[result.value] = kMostValues;
    std::vector<int> unused;
    for (int v = 0, next = 0; v < std::ssize(values); ++v) {
      const bool reuses = values[v].by_row && !unused.empty();
      values[v].place = reuses ? unused.back() : next++;
      if (reuses) unused.pop_back();
      for (int old = 0; old < v; ++old) {
        if (last_use[old] == v && values[old].by_row) unused.push_back(values[old].place);
      }
    }
  }

  Formula formula;
  int64_t rows;
  int64_t tile_columns;
  int64_t tile_rows;
  int64_t chunks;
  int64_t bands;
  std::vector<Input> inputs;
  std::vector<Value> values;
  int direct = -1;  // The result that the last instruction writes itself.
};

// One thread's pass over some of the bands.
class Interpreter {
 public:
  // `partial_sums` has a row for each band of each summed result.
  Interpreter(const Schedule& schedule, Inputs inputs, Outputs outputs, float* partial_sums)
      : schedule_(schedule),
        formula_(schedule.formula),
        inputs_(inputs),
        outputs_(outputs),
        partial_sums_(partial_sums) {}

  void RunBand(int64_t band, int64_t chunk) {
    if (const int64_t column = chunk * schedule_.tile_columns; column != column_) {
      column_ = column;
      width_ = std::min(schedule_.tile_columns, formula_.columns() - column);
      Evaluate(0, schedule_.tile_rows, /*by_row=*/false);
    }
    for (size_t r = 0; r < formula_.results.size(); ++r) {
      if (formula_.results[r].summed) std::fill_n(sums_[r], kTile, 0.0F);
    }
    const int64_t band_rows = schedule_.tile_rows * kBandTiles;
    const int64_t end = std::min(schedule_.rows, (band + 1) * band_rows);
    for (int64_t row = band * band_rows; row < end; row += schedule_.tile_rows) {
      Evaluate(row, std::min(schedule_.tile_rows, end - row), /*by_row=*/true);
      for (int r = 0; r < std::ssize(formula_.results); ++r) {
        if (r != schedule_.direct) Store(r);
      }
    }
    for (size_t r = 0, summed = 0; r < formula_.results.size(); ++r) {
      if (!formula_.results[r].summed) continue;
      float* total =
          partial_sums_ + (summed++ * schedule_.bands + band) * formula_.columns() + column_;
      std::copy_n(sums_[r], width_, total);
      for (int64_t row = 1; row < schedule_.tile_rows; ++row) {
        simd::FoldEach(simd::Fold::kSum, {{sums_[r] + row * width_}}, total, width_);
      }
    }
  }

 private:
  void Evaluate(int64_t row, int64_t rows, bool by_row) {
    position_ = row * formula_.columns() + column_;
    size_ = rows * width_;
    for (int v = 0; v < std::ssize(schedule_.values); ++v) {
      const Schedule::Value& value = schedule_.values[v];
      if (value.by_row != by_row) continue;
      float* out = registers_[value.place];
      sources_[v] = {{out}, value.uniform};
      v < formula_.inputs ? Load(v, row, rows, out) : Compute(v, out);
    }
  }

  void Load(int v, int64_t row, int64_t rows, float* out) {
    const Schedule::Input& input = schedule_.inputs[v];
    const auto read = [&](int64_t offset, float* to, int64_t count) {
      if (input.dtype == DType::kBool) {
        std::copy_n(static_cast<const uint8_t*>(inputs_[v]) + offset, count, to);
      } else {
        simd::Convert(simd::ConstFloats{inputs_[v], input.dtype} + offset, {to}, count, 1);
      }
    };
    const auto start_of = [&](int64_t r) {
      return input.rows.OffsetsAt(r)[0] + (input.by_column ? column_ : 0);
    };
    if (sources_[v].repeated) return read(start_of(row), out, 1);
    if (input.contiguous && input.dtype == DType::kBool) return read(start_of(row), out, size_);
    if (input.contiguous) {
      sources_[v].values = simd::ConstFloats{inputs_[v], input.dtype} + start_of(row);
      return;
    }
    for (int64_t r = 0; r < rows; ++r, out += width_) {
      read(start_of(row + r), out, input.by_column ? width_ : 1);
      if (!input.by_column) std::fill_n(out + 1, width_ - 1, *out);
    }
  }

  void Compute(int v, float* out) {
    const Formula::Instruction& instruction = formula_.instructions[v - formula_.inputs];
    const std::vector<int>& operands = instruction.operands;
    const int64_t size = sources_[v].repeated ? 1 : size_;
    if (const simd::Map map = schedule_.values[v].map) {
      const simd::Source sources[] = {sources_[operands.front()], sources_[operands.back()]};
      const bool direct = schedule_.direct >= 0 && v + 1 == std::ssize(schedule_.values);
      return map(sources, direct ? TargetOf(schedule_.direct) : simd::Floats{out}, size);
    }
    std::array<const float*, 3> x = {};
    for (size_t i = 0; i < operands.size(); ++i) x[i] = Spread(operands[i], spare_[i], size);
    switch (instruction.kind) {
      case Kind::kScalar: return TestOf(instruction.op)(x[0], x[1], out, size);
      case Kind::kDropout: return Drop(x[0], out);
      case Kind::kConstant: *out = instruction.constant; break;
      case Kind::kCopy: std::copy_n(x[0], size, out); break;
      case Kind::kWhere:
        for (int64_t i = 0; i < size; ++i) {
          const float if_true = x[1][i];
          const float if_false = x[2][i];
          out[i] = x[0][i] != 0 ? if_true : if_false;
        }
    }
  }

  void Drop(const float* x, float* y) const {
    const Formula::Dropout& dropout = *formula_.dropout;
    const auto* key = static_cast<const uint64_t*>(inputs_.back());
    const simd::DropoutMask mask{key[0], key[1], static_cast<uint64_t>(dropout.stream),
                                 dropout.rate};
    for (int64_t i = 0, count = 0; i < size_; i += count) {
      count = std::min(size_ - i, dropout.run - (position_ + i) % dropout.run);
      simd::Drop(mask, dropout.GlobalIndex(position_ + i, key[2]), {x + i}, {y + i}, count);
    }
  }

  void Store(int r) {
    const Formula::Result& result = formula_.results[r];
    const float* x = Spread(result.value, spare_[0], size_);
    if (result.summed) return simd::FoldEach(simd::Fold::kSum, {{x}}, sums_[r], size_);
    if (result.dtype != DType::kBool) return simd::Convert({x}, TargetOf(r), size_, 1);
    std::transform(x, x + size_, static_cast<bool*>(outputs_[r]) + position_,
                   [](float value) { return value != 0; });
  }

  simd::Floats TargetOf(int r) const {
    return simd::Floats{outputs_[r], formula_.results[r].dtype} + position_;
  }

  // A value as a float32 for each element.
  const float* Spread(int v, float* spare, int64_t size) const {
    const simd::Source& source = sources_[v];
    const auto* floats = static_cast<const float*>(source.values.data);
    if (source.repeated) {
      std::fill_n(spare, size, *floats);
    } else if (IsHalf(source.values.dtype)) {
      simd::Convert(source.values, {spare}, size, 1);
    } else {
      return floats;
    }
    return spare;
  }

  const Schedule& schedule_;
  const Formula& formula_;
  const Inputs inputs_;
  const Outputs outputs_;
  float* const partial_sums_;

  // The tile.
  int64_t column_ = -1;
  int64_t width_ = 0;
  int64_t position_ = 0;
  int64_t size_ = 0;

  std::array<simd::Source, kMostValues> sources_;
  alignas(64) float registers_[kMostValues][kTile];
  alignas(64) float spare_[3][kTile];
  alignas(64) float sums_[Formula::kMostResults][kTile];
};

}  // namespace

std::unique_ptr<Kernel> PrepareFused(const Call& call, const Context& context) {
  const Schedule schedule(call);
  const int64_t columns = schedule.formula.columns();
  std::vector<std::pair<size_t, std::shared_ptr<Kernel>>> add_bands;  // For each summed result.
  int64_t inner_bytes = 0;
  for (size_t r = 0; r < call.outputs.size(); ++r) {
    if (!schedule.formula.results[r].summed) continue;
    const OpTypes types{.inputs = {{DType::kFloat32, {schedule.bands, columns}}},
                        .outputs = {{call.outputs[r].dtype, {1, columns}}}};
    add_bands.emplace_back(r, PrepareReduceSum(WholeCall("ReduceSum", types), context));
    inner_bytes = std::max(inner_bytes, add_bands.back().second->WorkspaceBytes());
  }
  WorkspaceLayout layout;
  const auto partial = layout.Add<float>(add_bands.size() * schedule.bands * columns);
  const auto inner = layout.Add<std::byte>(inner_bytes);
  const int64_t tasks = schedule.bands * schedule.chunks;
  const Parallel parallel(context.threads, tasks,
                          schedule.rows * columns / tasks * schedule.formula.instructions.size());
  return MakeKernel(layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      Interpreter interpreter(schedule, inputs, outputs, partial.In(workspace));
      for (int64_t task = begin; task < end; ++task) {
        interpreter.RunBand(task / schedule.chunks, task % schedule.chunks);
      }
    });
    for (size_t s = 0; s < add_bands.size(); ++s) {
      const void* const sums[] = {partial.In(workspace) + s * schedule.bands * columns};
      add_bands[s].second->Run(sums, outputs.subspan(add_bands[s].first, 1), inner.In(workspace));
    }
  });
}

}  // namespace partita::cpu
