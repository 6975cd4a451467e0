#include "io/file.h"

#include <sys/stat.h>

#include <filesystem>
#include <iterator>

#include "io/byte_size.h"
#include "io/glob.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

int64_t CountFiles(const Scratch& scratch) {
  return std::distance(fs::directory_iterator(scratch.folder()), {});
}

TEST(ReadTextFile, DropsOnlyTheByteOrderMark) {
  const Scratch scratch;
  EXPECT_EQ(ReadTextFile(scratch.Write("a", "\xEF\xBB\xBFone\r\ntwo"), 100), "one\r\ntwo");
  EXPECT_EQ(ReadTextFile(scratch.Write("b", ""), 100), "");
}

TEST(ReadTextFile, SaysWhyItCannot) {
  const Scratch scratch;
  EXPECT_THAT([&] { ReadTextFile(scratch.Path("gone"), 9); }, IsRefusedWith("gone", "No such"));
  EXPECT_THAT([&] { ReadTextFile(scratch.folder(), 9); }, IsRefusedWith("is a folder"));
  EXPECT_THAT([&] { ReadTextFile(scratch.Write("big", "0123456789"), 9); },
              IsRefusedWith("big", "10 bytes", "limit is 9"));
  ASSERT_EQ(mkfifo(scratch.Path("fifo").c_str(), 0600), 0);
  EXPECT_THAT([&] { ReadTextFile(scratch.Path("fifo"), 9); }, IsRefusedWith("a pipe"));
}

TEST(AtomicFile, ReplacesOnlyOnCommit) {
  const Scratch scratch;
  const std::string path = scratch.Write("plan", "old");
  AtomicFile file(path);
  file.Write("new");
  EXPECT_EQ(ReadTextFile(path, 9), "old");
  file.Commit();
  EXPECT_EQ(ReadTextFile(path, 9), "new");
  EXPECT_EQ(CountFiles(scratch), 1);
}

TEST(AtomicFile, LeavesNothingWhenAbandoned) {
  const Scratch scratch;
  AtomicFile(scratch.Path("plan")).Write("half");
  RequireWritable(scratch.Path("weights"));
  EXPECT_EQ(CountFiles(scratch), 0);
}

TEST(AtomicFile, WritesThroughALink) {
  const Scratch scratch;
  fs::create_symlink(scratch.Write("real", "old"), scratch.Path("link"));
  WriteFileAtomically(scratch.Path("link"), "new");
  EXPECT_TRUE(fs::is_symlink(scratch.Path("link")));
  EXPECT_EQ(ReadTextFile(scratch.Path("real"), 9), "new");
}

TEST(RequireWritable, NamesThePath) {
  const Scratch scratch;
  scratch.Write("file", "");
  EXPECT_THAT([&] { RequireWritable(scratch.Path("file/w.safetensors")); },
              IsRefusedWith("file/w.safetensors", "Not a directory"));
  EXPECT_THAT([&] { RequireWritable(scratch.Path("gone/w")); }, IsRefusedWith("gone/w", "No such"));
  EXPECT_THAT([&] { RequireWritable(scratch.folder()); }, IsRefusedWith("names a folder"));
  EXPECT_THAT([] { RequireWritable(""); }, IsRefusedWith("empty"));
}

TEST(Paths, StayInsideTheirFolder) {
  EXPECT_EQ(PathBeside("m/index.json", "./parts/../a.bin"), "m/a.bin");
  EXPECT_EQ(PathBeside("index.json", "a.bin"), "a.bin");
  for (const char* name : {"../a.bin", "parts/../../a.bin", "/a.bin", ""}) {
    EXPECT_THAT([&] { PathBeside("m/index.json", name); }, IsRefusedWith("index.json", "inside"));
  }
}

TEST(Paths, HaveExtensionsInAnyCase) {
  EXPECT_TRUE(HasExtension("Model.ONNX", ".onnx"));
  EXPECT_FALSE(HasExtension("model.onnx.data", ".onnx"));
  EXPECT_FALSE(HasExtension("x", ".onnx"));
}

TEST(Glob, MatchesWholeNames) {
  EXPECT_TRUE(MatchesGlob("*.bias", "h.0/attn.bias"));
  EXPECT_TRUE(MatchesGlob("h.?.*", "h.3.mlp"));
  EXPECT_TRUE(MatchesGlob("h.[0-3].*", "h.3.mlp"));
  EXPECT_TRUE(MatchesGlob("w[0]", "w[0]"));
  EXPECT_FALSE(MatchesGlob("h.?.*", "h.31.mlp"));
  EXPECT_FALSE(MatchesGlob("bias", "h.bias"));
}

TEST(ParseByteSize, ReadsSizesAsPeopleWriteThem) {
  EXPECT_EQ(ParseByteSize("900MB"), 900'000'000);
  EXPECT_EQ(ParseByteSize("40GiB"), int64_t{40} << 30);
  EXPECT_EQ(ParseByteSize("40gb"), 40'000'000'000);
  EXPECT_EQ(ParseByteSize(" 1.5 G "), 1'500'000'000);
  EXPECT_EQ(ParseByteSize("2ki"), 2048);
  EXPECT_EQ(ParseByteSize("4096"), 4096);
  EXPECT_EQ(ParseByteSize("8e9 B"), 8'000'000'000);
  for (const char* text : {"", "GB", "-1GB", "0", "1XB", "1GiBs", "nan", "inf", "1e30", "1,5G"}) {
    EXPECT_THAT([&] { ParseByteSize(text); }, IsRefusedWith("not a size")) << text;
  }
}

}  // namespace
}  // namespace partita
