#include "runtime/cuda/generated/source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "graph/arithmetic.h"
#include "ops_info/ops/philox.h"

namespace partita::cuda {
namespace {

using Kind = Formula::Instruction::Kind;

static_assert(std::size(GeneratedArguments{}.in) == Formula::kMostInputs + 1 &&
              std::size(GeneratedArguments{}.out) == Formula::kMostResults &&
              std::size(GeneratedArguments{}.extents) == Formula::kMostDims);

// Enough tasks to fill any GPU several times over.
constexpr int64_t kManyTasks = 1024;

// A thread keeps its columns, so what does not vary along the rows is loaded and computed once.
constexpr std::string_view kSkeleton = R"(#include "runtime/cuda/generated/prelude.cuh"
using namespace partita;
using namespace partita::cuda;
using namespace partita::cuda::stored;
using Index = {index};
constexpr int kWidth = {width};
#define EACH _Pragma("unroll") for (int e = 0; e < kWidth; ++e)

extern "C" __global__ void __launch_bounds__(kGeneratedThreads) {name}(GeneratedArguments a) {{
  const Index lanes = a.lanes, chunks = a.chunks, columns = a.columns, band_rows = a.band_rows;
  const Index slot = threadIdx.x / lanes, slots = kGeneratedThreads / lanes;
  for (Index task = blockIdx.x; task < a.bands * chunks; task += gridDim.x) {{
    const Index band = task / chunks, first = task % chunks * lanes * kWidth;
    const Index column = first + threadIdx.x % lanes * kWidth;
    const Index end = (band + 1) * band_rows < a.rows ? (band + 1) * band_rows : a.rows;
{declare}    if (slot < slots && column < columns) {{
{once}      for (Index row = band * band_rows + slot; row < end; row += slots) {{
        const Index position = row * columns + column;
{each_row}      }}
    }}
{after}  }}
}}
)";

// How many neighbouring elements a thread takes: 16 bytes of the narrowest float, if they divide
// the rows and the dropout's runs.
int64_t WidthOf(const Formula& formula, const Call& call) {
  const auto is_half = [](const TensorType& type) { return IsHalf(type.dtype); };
  const bool any_half =
      std::ranges::any_of(call.inputs, is_half) || std::ranges::any_of(call.outputs, is_half);
  int64_t width = std::gcd<int64_t>(any_half ? 8 : 4, formula.columns());
  if (const auto& mask = formula.dropout) {
    for (const int64_t length : {mask->first, mask->run, mask->run_pitch, mask->batch_pitch}) {
      width = std::gcd(width, length);
    }
  }
  return width;
}

GeneratedArguments ArgumentsOf(const Formula& formula, int64_t width, bool has_sums) {
  constexpr int64_t kWarp = 32;
  constexpr int64_t kMostRowsOfThread = 8;
  GeneratedArguments a = {.rows = formula.rows(), .columns = formula.columns()};
  std::ranges::copy(formula.shape, a.extents);
  const int64_t packs = a.columns / width;
  a.chunks = CeilDiv(packs, a.rows >= kGeneratedThreads / kWarp ? kWarp : kGeneratedThreads);
  a.lanes = CeilDiv(packs, a.chunks);
  const int64_t slots = kGeneratedThreads / a.lanes;
  // Each band leaves a row of partial sums, so with sums the bands stay few.
  const int64_t rows_of_thread = CeilDiv(a.rows, slots * CeilDiv(kManyTasks, a.chunks));
  a.band_rows = slots * (has_sums ? rows_of_thread : std::min(rows_of_thread, kMostRowsOfThread));
  a.bands = CeilDiv(a.rows, a.band_rows);
  if (const auto& mask = formula.dropout) {
    a.stream = mask->stream;
    a.first = mask->first;
    a.run = mask->run;
    a.run_pitch = mask->run_pitch;
    a.batch_pitch = mask->batch_pitch;
    a.threshold = KeepThreshold(mask->rate);
    a.kept_factor = 1 / (1 - mask->rate);
  }
  return a;
}

// Where an input of this shape has the element of `row` and `column`.
std::string OffsetIn(const Shape& input, const Shape& shape) {
  if (input == shape) return "position";
  std::string offset = input.back() > 1 ? "column" : "Index(0)";
  std::string stride = input.back() > 1 ? "columns" : "Index(1)";
  std::string outer = "row";
  for (int d = std::ssize(shape) - 2; d >= 0; --d) {
    const std::string extent = fmt::format("Index(a.extents[{}])", d);
    if (input[d] > 1) {
      offset += fmt::format(" + {}{} * {}", outer, d > 0 ? " % " + extent : "", stride);
      stride += " * " + extent;
    }
    outer += " / " + extent;
  }
  return offset;
}

// The parts of the skeleton, and the body of the kernel that finishes the sums.
struct Writer {
  void Line(bool by_row, const std::string& line) {
    (by_row ? each_row : once) += std::string(by_row ? 8 : 6, ' ') + line + "\n";
  }

  void AddInput(const TensorType& type, const Shape& shape) {
    const size_t v = by_row.size();
    by_row.push_back(type.shape == shape || NumElements(type.shape) > type.shape.back());
    Line(by_row[v],
         fmt::format("float v{0}[kWidth]; Load<{1}, {2}>(a.in[{0}], {3}, v{0});", v,
                     NameOf(type.dtype), type.shape.back() > 1, OffsetIn(type.shape, shape)));
  }

  void AddInstruction(const Formula::Instruction& instruction) {
    const size_t v = by_row.size();
    by_row.push_back(instruction.kind == Kind::kDropout ||
                     std::ranges::any_of(instruction.operands, [&](int x) { return by_row[x]; }));
    Line(by_row[v],
         fmt::format("float v{0}[kWidth]; EACH v{0}[e] = {1};", v, ExpressionOf(instruction)));
  }

  // All loads come before any store, as an output may be an input's buffer.
  void AddValues(const Formula& formula, const Call& call) {
    for (int i = 0; i < formula.inputs; ++i) AddInput(call.inputs[i], formula.shape);
    if (formula.dropout) {
      Line(true, fmt::format("bool kept[kWidth]; DrawMask(a, a.in[{}], position, kept);",
                             formula.inputs));
    }
    for (const auto& instruction : formula.instructions) AddInstruction(instruction);
  }

  void AddResult(size_t r, const Formula::Result& result) {
    const std::string_view type = NameOf(result.dtype);
    if (!result.summed) {
      return Line(true, fmt::format("Store<{}>(a.out[{}], position, v{});", type, r, result.value));
    }
    declare += fmt::format("    float sum{}[kWidth] = {{}};\n", sums);
    Line(true, fmt::format("EACH sum{}[e] += v{}[e];", sums, result.value));
    after += fmt::format(
        "    StoreBlockSums(sum{0}, lanes, a.partial_sums + ({0} * a.bands + band) * columns + "
        "first, columns - first);\n",
        sums);
    finish += fmt::format("  FinishSums<{}>(a, {}, a.out[{}]);\n", type, sums++, r);
  }

  std::vector<bool> by_row;  // For each value.
  int sums = 0;
  std::string declare, once, each_row, after, finish;
};

}  // namespace

std::string ExpressionOf(const Formula::Instruction& instruction) {
  std::vector<std::string> x;
  for (const int operand : instruction.operands) x.push_back(fmt::format("v{}[e]", operand));
  switch (instruction.kind) {
    case Kind::kScalar:
      return fmt::format("scalar::{}({})", NameOf(instruction.op), fmt::join(x, ", "));
    case Kind::kWhere: return fmt::format("{} != 0 ? {} : {}", x[0], x[1], x[2]);
    case Kind::kDropout: return fmt::format("kept[e] ? {} * a.kept_factor : 0.0f", x[0]);
    case Kind::kConstant:
      return fmt::format("__uint_as_float({:#x}u)",
                         std::bit_cast<uint32_t>(static_cast<float>(instruction.constant)));
    case Kind::kCopy: break;
  }
  return x[0];
}

FormulaSource SourceOfFormula(const Formula& formula, const Call& call) {
  Writer writer;
  writer.AddValues(formula, call);
  const int64_t width = WidthOf(formula, call);
  return {writer.once + writer.each_row, width, ArgumentsOf(formula, width, /*has_sums=*/false)};
}

GeneratedSource GenerateSource(const Call& call) {
  const Formula formula = FormulaOf(call.attributes);
  Writer writer;
  writer.AddValues(formula, call);
  for (size_t r = 0; r < formula.results.size(); ++r) writer.AddResult(r, formula.results[r]);

  const int64_t width = WidthOf(formula, call);
  const bool is_small = NumElements(formula.shape) < int64_t{1} << 31;
  std::string text =
      fmt::format(kSkeleton, fmt::arg("index", is_small ? "uint32_t" : "uint64_t"),
                  fmt::arg("width", width), fmt::arg("name", kFormulaKernel),
                  fmt::arg("declare", writer.declare), fmt::arg("once", writer.once),
                  fmt::arg("each_row", writer.each_row), fmt::arg("after", writer.after));
  if (writer.sums > 0) {
    text += fmt::format("\nextern \"C\" __global__ void {}(GeneratedArguments a) {{\n{}}}\n",
                        kFinishKernel, writer.finish);
  }
  return {text, ArgumentsOf(formula, width, writer.sums > 0), writer.sums};
}

}  // namespace partita::cuda
