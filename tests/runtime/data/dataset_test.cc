#include "runtime/data/dataset.h"

#include <array>
#include <filesystem>
#include <set>
#include <tuple>

#include "io/safetensors.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::Each;
using testing::ElementsAre;
using Rows = std::vector<int64_t>;

class DatasetTest : public testing::Test {
 protected:
  static std::vector<DataField> Classifier() {
    return {{"x", DType::kFloat32, {2}}, {"labels", DType::kInt64, {}, 10, true}};
  }

  static std::vector<DataField> LanguageModel(int64_t vocabulary) {
    return {{"input_ids", DType::kInt64, {3}, vocabulary},
            {"labels", DType::kInt64, {3}, vocabulary, true}};
  }

  std::string Save(const std::string& name, const std::map<std::string, Array>& arrays) const {
    WriteSafetensors(scratch_.Path(name), arrays);
    return scratch_.Path(name);
  }

  std::string SaveTokens(const std::string& name, const Rows& tokens, DType dtype) const {
    const Array array = Array::FromInts({std::ssize(tokens)}, tokens, dtype);
    return scratch_.Write(name,
                          std::string_view(reinterpret_cast<char*>(array.data()), array.bytes()));
  }

  Scratch scratch_;
};

TEST_F(DatasetTest, JoinsFilesOfDifferentTypes) {
  const std::vector<std::string> files = {
      Save("a.safetensors", {{"x", Array::FromInts({2, 2}, {0, 1, 2, 255}, DType::kUInt8)},
                             {"labels", Array::FromInts({2}, {0, -100}, DType::kInt32)},
                             {"unused", Array(DType::kBool, {7})}}),
      Save("none.safetensors",
           {{"x", Array(DType::kFloat32, {0, 2})}, {"labels", Array(DType::kInt64, {0})}}),
      Save("B.SAFETENSORS", {{"x", Array::FromDoubles({2, 2}, {4, 5, 6, 7.5}, DType::kFloat16)},
                             {"labels", Array::FromInts({2, 1}, {8, 9}, DType::kUInt8)}})};
  const Dataset data(files, Classifier());
  EXPECT_EQ(data.rows(), 4);
  const Array x = data.Read("x", Rows{1, 2, 3, 0});
  EXPECT_EQ(x.dtype(), DType::kFloat32);
  EXPECT_THAT(x.shape(), ElementsAre(4, 2));
  EXPECT_THAT(x.ToDoubles(), ElementsAre(2, 255, 4, 5, 6, 7.5, 0, 1));
  EXPECT_THAT(data.Read("labels", Rows{3, 3, 0, 1}).ToInts(), ElementsAre(9, 9, 0, -100));
  EXPECT_THAT(data.Read("x", {}).shape(), ElementsAre(0, 2));
  EXPECT_THAT(PeekDataShapes(files).at("x"), ElementsAre(2, 2));
}

TEST_F(DatasetTest, NamesTheFileRowAndValueThatAreOutOfRange) {
  const auto file = [&](const std::string& name, const Rows& labels) {
    return Save(name,
                {{"x", Array(DType::kFloat32, {3, 2})}, {"labels", Array::FromInts({3}, labels)}});
  };
  const Dataset data({file("good", {0, 1, 2}), file("bad", {9, 10, -1})}, Classifier());
  EXPECT_THAT(data.Read("labels", Rows{3}).ToInts(), ElementsAre(9));
  EXPECT_THAT([&] { data.Read("labels", Rows{2, 3, 4}); },
              IsRefusedWith("/bad: row 1 of 'labels' holds 10", "0 to 9"));
  EXPECT_THAT([&] { data.Read("labels", Rows{5}); }, IsRefusedWith("row 2", "holds -1"));
}

TEST_F(DatasetTest, OnlyLabelsMayBeIgnored) {
  const Array ids = Array::FromInts({2, 3}, {1, 1, 1, 1, 1, -100});
  const Dataset data({Save("d", {{"input_ids", ids}, {"labels", ids}})}, LanguageModel(5));
  EXPECT_THAT(data.Read("labels", Rows{1}).ToInts(), ElementsAre(1, 1, -100));
  EXPECT_THAT([&] { data.Read("input_ids", Rows{0, 1}); }, IsRefusedWith("row 1", "holds -100"));
}

TEST_F(DatasetTest, RefusesTensorsThatDoNotFit) {
  const Array x(DType::kFloat32, {3, 2});
  const Array labels(DType::kInt64, {3});
  const std::vector<std::pair<std::map<std::string, Array>, std::string>> cases = {
      {{{"x", x}, {"target", labels}}, "no tensor 'labels', only 'target', 'x'"},
      {{{"x", x.Reshaped({2, 3})}, {"labels", labels}}, "float32[2,3], but each row must be [2]"},
      {{{"x", x}, {"labels", Array(DType::kInt64, {})}}, "int64[], but each row"},
      {{{"x", x}, {"labels", Array(DType::kInt64, {4})}}, "'x' has 3 rows and 'labels' has 4"},
      {{{"x", x}, {"labels", labels.CastTo(DType::kFloat32)}}, "integers are needed"},
      {{{"x", x.CastTo(DType::kInt64)}, {"labels", labels}}, "floats are needed"},
      {{{"x", Array(DType::kFloat32, {0, 2})}, {"labels", Array(DType::kInt64, {0})}}, "no rows"},
  };
  for (const auto& [arrays, reason] : cases) {
    const std::string path = Save("data.safetensors", arrays);
    EXPECT_THAT([&] { Dataset({path}, Classifier()); }, IsRefusedWith(path, reason));
  }
}

TEST_F(DatasetTest, ReportsAFileCutShortAfterOpening) {
  const std::string path = scratch_.Write("a.txt", "abcdefg");
  const Dataset data({path}, LanguageModel(256));
  std::filesystem::resize_file(path, 5);
  EXPECT_THAT([&] { data.Read("labels", Rows{1}); }, IsRefusedWith(path, "cut short"));
}

TEST_F(DatasetTest, CutsTextIntoWindowsWithNextTokenLabels) {
  const std::string path = scratch_.Write("NOTES.TXT", "\xEF\xBB\xBFxy\r\nz\xC3\xA9!?");
  std::vector<DataField> fields = LanguageModel(256);
  fields.push_back({"attention_mask", DType::kBool, {3}});
  const Dataset data({path}, fields);
  EXPECT_EQ(data.rows(), 2);
  EXPECT_THAT(data.Read("input_ids", Rows{0, 1}).ToInts(),
              ElementsAre('x', 'y', '\r', '\n', 'z', 0xC3));
  EXPECT_THAT(data.Read("labels", Rows{1, 0}).ToInts(),
              ElementsAre('z', 0xC3, 0xA9, 'y', '\r', '\n'));
  EXPECT_THAT(data.Read("attention_mask", Rows{1}).ToInts(), ElementsAre(1, 1, 1));
  EXPECT_TRUE(PeekDataShapes({path}).empty());
}

TEST_F(DatasetTest, ReadsTokensOfBothWidths) {
  const std::string narrow = SaveTokens("a.bin", {1, 2, 3, 65535}, DType::kUInt16);
  EXPECT_THAT(Dataset({narrow}, LanguageModel(65536)).Read("labels", Rows{0}).ToInts(),
              ElementsAre(2, 3, 65535));
  const std::string wide = SaveTokens("b.BIN", {1, 2, 3, 128000}, DType::kUInt32);
  const Dataset data({wide}, LanguageModel(128256), {.token_type = DType::kUInt32});
  EXPECT_THAT(data.Read("labels", Rows{0}).ToInts(), ElementsAre(2, 3, 128000));
  EXPECT_THAT([&] { Dataset({wide}, LanguageModel(65537)); },
              IsRefusedWith("65537", "`token-type=uint32`"));
}

TEST_F(DatasetTest, RefusesTokenFilesThatDoNotFit) {
  const auto open = [](const std::string& path) {
    return [=] { Dataset({path}, LanguageModel(256)); };
  };
  EXPECT_THAT(open(scratch_.Write("odd.bin", "123456789")), IsRefusedWith("odd.bin", "9 bytes"));
  EXPECT_THAT(open(scratch_.Write("short.txt", "abc")), IsRefusedWith("3 tokens", "takes 4"));
  EXPECT_THAT(open(scratch_.Write("empty.txt", "")), IsRefusedWith("0 tokens"));
  EXPECT_THAT(open(SaveTokens("wide.bin", Rows(300, 7), DType::kUInt32)),
              IsRefusedWith("every second uint16", "`token-type=uint32`"));
  EXPECT_THAT([&] { Dataset({scratch_.Write("a.txt", "abcdefg")}, Classifier()); },
              IsRefusedWith("a.txt", "'x' with rows of float32[2]"));
}

std::string Bytes(const Rows& numbers, DType dtype) {
  const Array array = Array::FromInts({std::ssize(numbers)}, numbers, dtype);
  return {reinterpret_cast<char*>(array.data()), static_cast<size_t>(array.bytes())};
}

std::string LlmCHeader(int64_t magic, int64_t version, int64_t count) {
  return Bytes({magic, version, count}, DType::kInt32) + std::string(1012, '\0');
}

std::string NumPyHeader(const std::string& type, const std::string& shape) {
  const std::string text =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}  \n", type, shape);
  return "\x93NUMPY" + Bytes({1, std::ssize(text)}, DType::kUInt16) + text;
}

// Of two sequences, with 4 and 3 tokens.
std::string MegatronIndex(int64_t code, int64_t width) {
  return std::string("MMIDIDX\0\0", 9) + Bytes({1}, DType::kInt64) + Bytes({code}, DType::kUInt8) +
         Bytes({2, 3}, DType::kInt64) + Bytes({4, 3}, DType::kInt32) +
         Bytes({0, 4 * width, 0, 1, 2}, DType::kInt64);
}

const Rows kSeven = {1, 2, 3, 4, 5, 6, 7};

TEST_F(DatasetTest, AFilesOwnStatementOfItsTypeWins) {
  scratch_.Write("wide.idx", MegatronIndex(4, 4));
  scratch_.Write("narrow.idx", MegatronIndex(8, 2));
  for (const auto& [name, header, dtype] : std::vector<std::tuple<std::string, std::string, DType>>{
           {"gpt2.bin", LlmCHeader(20240520, 1, 7), DType::kUInt16},
           {"llama.bin", LlmCHeader(20240801, 7, 7), DType::kUInt32},
           {"wide.bin", "", DType::kInt32},
           {"narrow.bin", "", DType::kUInt16},
           {"a.NPY", NumPyHeader("<i8", "7,"), DType::kInt64},
           {"numpy.bin", NumPyHeader("<u2", "1, 7"), DType::kUInt16}}) {
    const std::string path = scratch_.Write(name, header + Bytes(kSeven, dtype));
    for (const DataOptions& options :
         {DataOptions(), DataOptions{dtype == DType::kInt32 ? DType::kUInt32 : dtype}}) {
      const Dataset data({path}, LanguageModel(100'000), options);
      ASSERT_EQ(data.rows(), 2) << name;
      EXPECT_THAT(data.Read("input_ids", Rows{0}).ToInts(), ElementsAre(1, 2, 3)) << name;
      EXPECT_THAT(data.Read("labels", Rows{1}).ToInts(), ElementsAre(5, 6, 7)) << name;
    }
    EXPECT_THAT([&] { Dataset({path}, LanguageModel(256), {DType::kUInt8}); },
                IsRefusedWith(name, "leave out `token-type`"));
    std::filesystem::resize_file(path, std::filesystem::file_size(path) - SizeOf(dtype));
    EXPECT_THAT([&] { Dataset({path}, LanguageModel(256)); },
                IsRefusedWith(name, "counts 7 tokens"));
  }
}

TEST_F(DatasetTest, TokensAreNotReadAsHalvesOfWiderOnes) {
  const auto open = [&](const Rows& tokens, DType stored, DType given) {
    return [=, path = SaveTokens("a.bin", tokens, stored)] {
      Dataset({path}, LanguageModel(128256), {given});
    };
  };
  EXPECT_THAT(open(kSeven, DType::kInt64, DType::kUInt32),
              IsRefusedWith("64 bits", "`token-type=int64`"));
  EXPECT_THAT(open(kSeven, DType::kInt64, DType::kUInt16), IsRefusedWith("64 bits"));
  EXPECT_THAT(open({128000, 5, 70000, 9, 8, 7}, DType::kUInt32, DType::kUInt16),
              IsRefusedWith("32 bits"));
  EXPECT_NO_THROW(open(kSeven, DType::kInt64, DType::kInt64)());
  EXPECT_NO_THROW(open({5, 0, 5, 0, 5, 0, 5, 0, 5, 6}, DType::kUInt32, DType::kUInt32)());
}

TEST_F(DatasetTest, SaysWhatToDoWithFilesOfOtherKinds) {
  scratch_.Write("old.idx", std::string("TNTIDX\0\0", 8));
  for (const auto& [name, bytes, reason] : std::vector<std::array<std::string, 3>>{
           {"chats.jsonl", "{\"messages\": []}\n", "python -m partita prepare"},
           {"chats", "\xEF\xBB\xBF[{\"text\": \"a\"}]", "write_tokens"},
           {"rows.parquet", "PAR1", "prepare"},
           {"rows.pt", "PK\x03\x04", "write_tensors"},
           {"corpus.idx", MegatronIndex(8, 2), "name the .bin file"},
           {"old.bin", "12345678", "is not Megatron's index"},
           {"saved.bin", "PK\x03\x04 tokens.", "a zip file"},
           {"eval.bin", LlmCHeader(20240522, 1, 0), "20240522"},
           {"rows.npy", NumPyHeader("<u2", "2, 4") + "0123456789abcdef", "its shape is (2, 4)"},
           {"floats.npy", NumPyHeader("<f4", "1,") + "0123", "'<f4'"},
           {"mapped.npy", "12345678", "no NumPy header"},
           {"wide.txt", "\xFF\xFEtext", "UTF-16"}}) {
    const std::string path = scratch_.Write(name, bytes);
    EXPECT_THAT([&] { Dataset({path}, LanguageModel(256)); }, IsRefusedWith(name, reason));
  }
}

TEST_F(DatasetTest, TextIsNotReadAsBytesForAModelWithATokenizer) {
  const std::string path = scratch_.Write("a.txt", "abcdefg");
  const ModelTraits model{.tokenizer = "vocab.json"};
  EXPECT_THAT([&] { Dataset({path}, LanguageModel(999), {}, model); },
              IsRefusedWith("a.txt", "vocab.json", "prepare", "write_tokens"));
  EXPECT_EQ(Dataset({path}, LanguageModel(999), {DType::kUInt8}, model).rows(), 2);
}

TEST_F(DatasetTest, TokensAreNotShiftedForALossThatShiftsThem) {
  const Dataset data({SaveTokens("a.bin", kSeven, DType::kUInt16)}, LanguageModel(9), {},
                     {.shifts_labels = true});
  EXPECT_THAT(data.Read("labels", Rows{1}).ToInts(), ElementsAre(4, 5, 6));
}

TEST_F(DatasetTest, TokensNeedAChoiceForALossThatMovesItsLabels) {
  const std::string path = SaveTokens("a.bin", kSeven, DType::kUInt16);
  const auto labels = [&](std::optional<DataOptions::Labels> choice) {
    const Dataset data({path}, LanguageModel(9), {.labels = choice}, {.moves_labels = true});
    return data.Read("labels", Rows{1}).ToInts();
  };
  EXPECT_THAT([&] { labels(std::nullopt); }, IsRefusedWith("a.bin", "`labels=keep`"));
  EXPECT_THAT(labels(DataOptions::Labels::kKeep), ElementsAre(4, 5, 6));
  EXPECT_THAT(labels(DataOptions::Labels::kShift), ElementsAre(5, 6, 7));
}

TEST_F(DatasetTest, RefusesDataWithNoLabelThatCounts) {
  const auto file = [&](const std::string& name, int64_t last) {
    Rows labels(40'000, -100);
    labels.back() = last;
    return Save(name, {{"x", Array(DType::kUInt8, {40'000, 2})},
                       {"labels", Array::FromInts({40'000}, labels)}});
  };
  const std::string none = file("none", -100);
  EXPECT_THAT([&] { Dataset({none, none}, Classifier()); },
              IsRefusedWith("none and 1 more", "is -100"));
  EXPECT_EQ(Dataset({none, file("one", 3)}, Classifier()).rows(), 80'000);
}

TEST_F(DatasetTest, ReadsTheEndOfAFileLargerThanMemory) {
  const std::string path = scratch_.Write("sparse.bin", "");
  std::filesystem::resize_file(path, int64_t{600} << 30);
  const Dataset data({path}, LanguageModel(256));
  EXPECT_EQ(data.rows(), (int64_t{100} << 30) - 1);
  EXPECT_THAT(data.Read("labels", Rows{data.rows() - 1}).ToInts(), ElementsAre(0, 0, 0));
}

TEST(SyntheticDataset, DependsOnRowAndSeedAlone) {
  const std::vector<DataField> fields = {{"x", DType::kFloat32, {3}}, {"y", DType::kFloat32, {3}}};
  const auto read = [&](uint64_t seed, const char* field, const Rows& rows) {
    return Dataset::Synthetic(fields, 100, seed).Read(field, rows).ToDoubles();
  };
  const std::vector<double> both = read(1, "x", {4, 9});
  EXPECT_EQ(read(1, "x", {9}), std::vector(both.begin() + 3, both.end()));
  EXPECT_NE(read(1, "x", {9}), read(1, "x", {4}));
  EXPECT_NE(read(1, "x", {9}), read(2, "x", {9}));
  EXPECT_NE(read(1, "x", {9}), read(1, "y", {9}));
}

TEST(SyntheticDataset, DrawsEachKindOfField) {
  const Dataset data = Dataset::Synthetic({{"x", DType::kFloat32, {10000}},
                                           {"ids", DType::kInt64, {200}, 3},
                                           {"mask", DType::kInt64, {4}},
                                           {"flags", DType::kBool, {4}}},
                                          1, 0);
  double sum = 0;
  double squares = 0;
  for (const double value : data.Read("x", Rows{0}).ToDoubles()) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / 10000, 0, 0.04);
  EXPECT_NEAR(squares / 10000, 1, 0.06);
  const Rows ids = data.Read("ids", Rows{0}).ToInts();
  EXPECT_THAT(std::set(ids.begin(), ids.end()), ElementsAre(0, 1, 2));
  EXPECT_THAT(data.Read("mask", Rows{0}).ToInts(), Each(1));
  EXPECT_THAT(data.Read("flags", Rows{0}).ToInts(), Each(1));
}

}  // namespace
}  // namespace partita
