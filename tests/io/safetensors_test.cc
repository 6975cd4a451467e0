#include "io/safetensors.h"

#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>

#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::ElementsAre;

std::string WithLength(uint64_t length, std::string_view rest) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(rest);
}

std::string FileOf(const std::string& header, size_t data_bytes) {
  return WithLength(header.size(), header + std::string(data_bytes, '\1'));
}

std::string Entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape,
                     offsets);
}

TEST(Safetensors, ReadsEveryTypeByTheFormatsName) {
  const Scratch scratch;
  const std::map<std::string, DType> types = {
      {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}, {"F32", DType::kFloat32},
      {"F64", DType::kFloat64}, {"I8", DType::kInt8},       {"I16", DType::kInt16},
      {"I32", DType::kInt32},   {"I64", DType::kInt64},     {"U8", DType::kUInt8},
      {"U16", DType::kUInt16},  {"U32", DType::kUInt32},    {"U64", DType::kUInt64},
      {"BOOL", DType::kBool}};
  for (const auto& [name, dtype] : types) {
    const std::string entry = Entry("x", name, "[3]", fmt::format("[0,{}]", 3 * SizeOf(dtype)));
    const std::string header = R"({"__metadata__":{"format":"pt"},)" + entry + "}  ";
    const StoredArrays arrays =
        ReadSafetensors(scratch.Write(name, FileOf(header, 3 * SizeOf(dtype))));
    ASSERT_EQ(arrays.size(), 1);
    EXPECT_EQ(arrays.at("x").dtype, dtype);
    EXPECT_EQ(arrays.at("x").offset, 8 + header.size());
  }
}

TEST(Safetensors, StreamsAlignedTensorsInAnyOrder) {
  const Scratch scratch;
  const std::string path = scratch.Path("w.safetensors");
  SafetensorsWriter writer(path,
                           {{"bytes", DType::kUInt8, {3}},
                            {"empty", DType::kFloat32, {0, 4}},
                            {"half \"é\"", DType::kBFloat16, {2, 2}},
                            {"scalar", DType::kFloat64, {}}},
                           {{"format", "pt"}});
  writer.Append("half \"é\"", Array::FromDoubles({1, 2}, {1, 2}));
  writer.Append("bytes", Array::FromInts({3}, {7, 8, 255}));
  writer.Append("scalar", Array::FromDoubles({}, {0.1}));
  writer.Append("half \"é\"", Array::FromDoubles({1, 2}, {3, -0.5}));
  EXPECT_FALSE(std::filesystem::exists(path));
  writer.Commit();

  const StoredArrays arrays = ReadSafetensors(path);
  EXPECT_THAT(ReadArray(arrays.at("bytes")).ToInts(), ElementsAre(7, 8, 255));
  EXPECT_THAT(ReadArray(arrays.at("empty")).shape(), ElementsAre(0, 4));
  EXPECT_THAT(ReadArray(arrays.at("half \"é\"")).ToDoubles(), ElementsAre(1, 2, 3, -0.5));
  EXPECT_THAT(ReadArray(arrays.at("scalar")).ToDoubles(), ElementsAre(0.1));
  for (const auto& [name, array] : arrays) EXPECT_EQ(array.offset % SizeOf(array.dtype), 0) << name;
}

TEST(Safetensors, DoesNotPublishAnIncompleteFile) {
  const Scratch scratch;
  SafetensorsWriter writer(scratch.Path("w"), {{"x", DType::kFloat32, {2}}});
  writer.Append("x", Array::FromDoubles({1}, {1}));
  EXPECT_THROW(writer.Commit(), std::logic_error);
  EXPECT_FALSE(std::filesystem::exists(scratch.Path("w")));
}

TEST(Safetensors, RefusesDamagedFilesForTheirReason) {
  const Scratch scratch;
  const std::string x = Entry("x", "F32", "[2]", "[0,8]");
  const auto one = [](const std::string& entry) { return FileOf("{" + entry + "}", 8); };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "only 0 bytes"},
      {WithLength(uint64_t{1} << 50, "{}"), "header of 1125899906842624 bytes"},
      {WithLength(100, "{}"), "cut short within its header"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {std::string("PK\3\4\0\0\10\10rest", 12), "PyTorch's"},
      {FileOf("{\"x\":", 0), "not valid JSON"},
      {FileOf("[1]", 0), "JSON object"},
      {FileOf(std::string(4'000'001, '['), 0), "the limit for JSON"},
      {one("\"x\":{\"dtype\":" + std::string(99'999, '[') + std::string(99'999, ']') + "}"),
       "nests past the limit of 100 levels"},
      {one("\"x\":{\"dtype\":[[]]}"), "has type an array"},
      {one("\"x\":3"), "'x' has no \"dtype\""},
      {one(Entry("x", "F8_E4M3", "[8]", "[0,8]")), "F8_E4M3"},
      {one(Entry("x", "F32", "[-2]", "[0,8]")), "\"shape\": [-2]"},
      {one(Entry("x", "F32", "[4294967296,4294967296]", "[0,0]")), "2^56 elements"},
      {one(Entry("x", "F32", "[3]", "[0,8]")), "12 bytes, but its data_offsets are [0,8]"},
      {one(x + "," + Entry("y", "F32", "[1]", "[4,8]")), "'y' overlaps"},
      {one(Entry("x", "F32", "[1]", "[4,8]")), "'x' follows unused bytes"},
      {FileOf("{" + x + "}", 7), "cut short: tensor 'x'"},
      {FileOf("{" + x + "}", 9), "1 bytes after its last tensor"},
  };
  for (const auto& [bytes, reason] : cases) {
    const std::string path = scratch.Write("bad.safetensors", bytes);
    EXPECT_THAT([&] { ReadSafetensors(path); }, IsRefusedWith(path, reason));
  }
}

// At 4 MB, the tensor spans several of the reader's windows.
TEST(ReadShard, EqualsTheShardOfTheWholeTensor) {
  const Scratch scratch;
  const Array whole(DType::kInt32, {700, 1500});
  std::iota(whole.values<int32_t>().begin(), whole.values<int32_t>().end(), 0);
  WriteSafetensors(scratch.Path("w"), {{"a", Array(DType::kInt64, {3})}, {"w", whole}});
  const StoredArray stored = ReadSafetensors(scratch.Path("w")).at("w");
  std::mt19937 random(1);
  const auto span = [&](int64_t extent) -> Span {
    if (random() % 3 == 0) return {extent, 0, extent};
    const int64_t begin = random() % extent;
    return {extent, begin, static_cast<int64_t>(random() % (extent - begin + 1))};
  };
  for (int trial = 0; trial < 60; ++trial) {
    const Shard shard{{{span(2), span(350)}, {span(3), span(4), span(125)}}};
    const Array got = ReadShard(stored, shard);
    const Array want = ExtractShard(whole, shard);
    ASSERT_EQ(got.shape(), want.shape());
    ASSERT_EQ(std::memcmp(got.data(), want.data(), got.bytes()), 0) << trial;
  }
}

TEST(ReadShard, NamesTheTensorOfAShortOrMissingFile) {
  const Scratch scratch;
  StoredArray stored{scratch.Write("w.data", "0123456789"), 4, DType::kFloat32, {2}, "fc.weight"};
  EXPECT_THAT([&] { ReadArray(stored); }, IsRefusedWith("w.data", "fc.weight", "cut short"));
  stored.path = scratch.Path("gone.data");
  EXPECT_THAT([&] { ReadArray(stored); }, IsRefusedWith("gone.data", "fc.weight", "No such"));
}

}  // namespace
}  // namespace partita
