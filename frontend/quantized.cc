#include "frontend/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "graph/arithmetic.h"
#include "io/json.h"

namespace partita {
namespace {

constexpr int64_t kUsualBlock = 128;
constexpr int64_t kRunValues = 32;
constexpr int64_t kRunBytes = 16;
// The values of E2M1.
constexpr std::array<float, 16> kFp4 = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                        -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

// The values of E4M3, which has no infinity, and a NaN of each sign.
const std::array<float, 256>& Fp8Values() {
  static const std::array<float, 256> values = [] {
    std::array<float, 256> all{};
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3;
      const int mantissa = (code & 7) + (exponent > 0 ? 8 : 0);
      all[code] = code == 127 ? NAN : std::ldexp(mantissa, std::max(exponent, 1) - 10);
      all[code + 128] = -all[code];
    }
    return all;
  }();
  return values;
}

float FromE8M0(uint8_t code) { return code == 255 ? NAN : std::ldexp(1.0F, code - 127); }

Array ScalesAsFloats(const Array& stored) {
  if (IsFloat(stored.dtype())) return stored.CastTo(DType::kFloat32);
  Array scales(DType::kFloat32, stored.shape());
  std::ranges::transform(stored.values<uint8_t>(), scales.values<float>().begin(), FromE8M0);
  return scales;
}

// The length of the blocks that cut `extent` into `count`. Without a stated one it is the usual
// one, or else follows from the shapes, as in transformers.
std::optional<int64_t> BlockLength(int64_t extent, int64_t count, std::optional<int64_t> stated) {
  const int64_t expected = stated.value_or(kUsualBlock);
  if (CeilDiv(extent, expected) == count) return expected;
  if (count == 1 || (!stated && count > 0 && extent % count == 0)) return extent / count;
  return std::nullopt;
}

std::string TypeOf(const StoredArray& stored) {
  return stored.byte_float == ByteFloat::kNo ? ToString(TensorType{stored.dtype, stored.shape})
                                             : "float8" + ToString(stored.shape);
}

}  // namespace

std::optional<Shape> ScaleBlockOf(const std::string& config_path) {
  constexpr int64_t kMostConfigBytes = 16 << 20;
  constexpr int64_t kLongestBlock = int64_t{1} << 32;
  std::error_code ignored;
  if (!std::filesystem::exists(config_path, ignored)) return std::nullopt;
  const nlohmann::json config =
      ParseJsonObject(ReadTextFile(config_path, kMostConfigBytes), config_path);
  const nlohmann::json::json_pointer key("/quantization_config/weight_block_size");
  if (!config.contains(key) || config.at(key).is_null()) return std::nullopt;
  const nlohmann::json& block = config.at(key);
  const auto is_length = [&](const nlohmann::json& value) {
    return value.is_number_unsigned() && value > 0 && value <= kLongestBlock;
  };
  if (!block.is_array() || block.size() != 2 || !std::ranges::all_of(block, is_length)) {
    throw InputError("{}: \"weight_block_size\" is {}; it must be two whole numbers above 0",
                     config_path, Describe(block));
  }
  return block.get<Shape>();
}

LazyTensor WidenedFp8(const StoredArray& codes, StoredArray scales,
                      const std::optional<Shape>& block,
                      const std::shared_ptr<ArrayReader>& reader) {
  const Shape& shape = codes.shape;
  const int rank = shape.size();
  const auto refuse = [&] {
    throw InputError(
        "{}: tensor '{}' is {}, which is not one scale for each block of '{}', {}; check "
        "\"weight_block_size\" in the config.json beside it",
        scales.path, scales.name, TypeOf(scales), codes.name, TypeOf(codes));
  };
  if (rank == 2 && NumElements(scales.shape) == 1) scales.shape = {1, 1};
  const bool is_exponent = scales.dtype == DType::kUInt8 && scales.byte_float != ByteFloat::kE4M3;
  if (rank < 2 || std::ssize(scales.shape) != rank || !(IsFloat(scales.dtype) || is_exponent) ||
      !std::equal(shape.begin(), shape.end() - 2, scales.shape.begin()))
    refuse();
  std::array<int64_t, 2> lengths{};
  for (const int side : {0, 1}) {
    const std::optional<int64_t> length =
        BlockLength(shape[rank - 2 + side], scales.shape[rank - 2 + side],
                    block ? std::optional((*block)[side]) : std::nullopt);
    if (!length) refuse();
    lengths[side] = *length;
  }
  const auto read = [codes, scales, lengths, rank, reader](const Shard& shard) {
    Array result(DType::kFloat32, shard.LocalShape());
    if (result.size() == 0) return result;
    Shard grids = Shard::Whole(scales.shape);
    std::copy_n(shard.dims.begin(), rank - 2, grids.dims.begin());
    const Array factors = ScalesAsFloats(reader->Read(scales, grids));
    const Array bytes = reader->Read(codes, shard);
    const std::vector<int64_t> rows = shard.GlobalIndices(rank - 2);
    std::vector<int64_t> column_blocks = shard.GlobalIndices(rank - 1);
    for (int64_t& column : column_blocks) column /= lengths[1];

    const std::array<float, 256>& values = Fp8Values();
    const uint8_t* code = bytes.values<uint8_t>().data();
    float* target = result.values<float>().data();
    const int64_t grid_columns = scales.shape[rank - 1];
    for (int64_t grid = 0; grid < factors.size(); grid += scales.shape[rank - 2] * grid_columns) {
      for (const int64_t row : rows) {
        const float* scale = &factors.values<float>()[grid + row / lengths[0] * grid_columns];
        for (const int64_t column : column_blocks) *target++ = values[*code++] * scale[column];
      }
    }
    return result;
  };
  return {shape, read};
}

LazyTensor WidenedMxfp4(const StoredArray& blocks, const StoredArray& exponents, const Shape& shape,
                        const std::shared_ptr<ArrayReader>& reader) {
  const auto require = [&](const StoredArray& stored, const Shape& needed) {
    if (stored.dtype == DType::kUInt8 && stored.shape == needed) return;
    throw InputError("{}: tensor '{}' is {}, but the model needs uint8{}; use this model's weights",
                     stored.path, stored.name, TypeOf(stored), ToString(needed));
  };
  Shape runs = shape;
  runs.back() = CeilDiv(shape.back(), kRunValues);
  require(exponents, runs);
  runs.push_back(kRunBytes);
  require(blocks, runs);
  const auto read = [blocks, exponents, reader](const Shard& shard) {
    Array result(DType::kFloat32, shard.LocalShape());
    if (result.size() == 0) return result;
    const std::vector<int64_t> columns = shard.GlobalIndices(shard.dims.size() - 1);
    const int64_t first = columns.front() / kRunValues;
    const int64_t count = columns.back() / kRunValues - first + 1;
    Shard covering = shard;
    covering.dims.back() = {{exponents.shape.back(), first, count}};
    const Array factors = ScalesAsFloats(reader->Read(exponents, covering));
    covering.dims.push_back({{kRunBytes, 0, kRunBytes}});
    const Array bytes = reader->Read(blocks, covering);

    float* target = result.values<float>().data();
    for (int64_t run = 0; run < factors.size(); run += count) {
      const float* scale = &factors.values<float>()[run];
      const uint8_t* pairs = &bytes.values<uint8_t>()[run * kRunBytes];
      for (const int64_t column : columns) {
        const int64_t at = column - first * kRunValues;
        // Of the two values in a byte, the first has the low bits.
        *target++ = kFp4[(pairs[at / 2] >> (at % 2 * 4)) & 15] * scale[at / kRunValues];
      }
    }
    return result;
  };
  return {shape, read};
}

}  // namespace partita
