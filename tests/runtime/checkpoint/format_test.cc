#include <filesystem>
#include <fstream>

#include "runtime/checkpoint/checksums.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/tiling.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

auto IsDamaged(const std::string& reason) {
  return ThrowsMessage<DamagedCheckpoint>(HasSubstr(reason));
}

// One parameter, whose two halves lie in a file each.
Manifest WriteHalves(const Scratch& scratch, const Array& whole) {
  Manifest manifest;
  manifest.set_loss_scale(1);
  Manifest::Parameter& parameter = *manifest.add_parameters();
  parameter.set_name("w");
  parameter.add_shape(whole.size());
  Tiling& tiling = *manifest.add_tilings();
  for (const int file : {0, 1}) {
    const Shard half{{{{whole.size(), file * whole.size() / 2, whole.size() / 2}}}};
    AddTile(half, file, tiling);
    const std::string name = fmt::format("{}.safetensors", file);
    WriteSafetensors(scratch.Path(name), {{"weights/w", ExtractShard(whole, half)}});
    *manifest.add_files() = DescribeFile(scratch.folder(), name);
  }
  WriteManifest(scratch.folder(), manifest);
  return manifest;
}

Array ReadPart(const Scratch& scratch, int64_t extent, int64_t begin, int64_t size) {
  return CheckpointReader(scratch.folder())
      .Read("w", 0, {{{{extent, begin, size}}}}, DType::kFloat32);
}

TEST(Checkpoint, ChecksumsAreCrc32c) { EXPECT_EQ(ChecksumOf("123456789"), 0xE3069283); }

TEST(Checkpoint, AReaderMeetsOnlyTheFilesAndBlocksThatItNeeds) {
  const Scratch scratch;
  const int64_t extent = 3 << 20;  // Each half has two blocks.
  const Array whole(DType::kFloat32, {extent});
  whole.values<float>()[7] = 5;
  WriteHalves(scratch, whole);
  std::filesystem::remove(scratch.Path("1.safetensors"));
  std::fstream(scratch.Path("0.safetensors")).seekp(kChecksumBlockBytes + 100).put(1);

  EXPECT_THAT(ReadPart(scratch, extent, 6, 2).ToDoubles(), ElementsAre(0, 5));
  EXPECT_THAT([&] { ReadPart(scratch, extent, extent / 2 - 1, 1); },
              IsDamaged("0.safetensors: the block at byte 4194304 does not match"));
  EXPECT_THAT([&] { ReadPart(scratch, extent, extent / 2, 1); }, IsDamaged("1.safetensors"));
}

TEST(Checkpoint, NoChangeToOneByteGoesUnnoticed) {
  const Scratch scratch;
  const Array whole = RandomArray({DType::kFloat32, {4}}, 1);
  WriteHalves(scratch, whole);
  for (const std::string name : {"manifest.textproto", "0.safetensors"}) {
    const std::string sound = ReadTextFile(scratch.Path(name), 1 << 20);
    for (size_t place = 0; place + 1 < sound.size(); ++place) {
      std::string changed = sound;
      changed[place] ^= 1;
      scratch.Write(name, changed);
      if (changed.starts_with("version: 3")) {
        EXPECT_THAT([&] { ReadPart(scratch, 4, 0, 4); }, IsRefusedWith("format version 3"));
      } else {
        EXPECT_THROW(ReadPart(scratch, 4, 0, 4), DamagedCheckpoint) << name << " at " << place;
      }
      scratch.Write(name, sound.substr(0, place));
      EXPECT_THROW(ReadPart(scratch, 4, 0, 4), DamagedCheckpoint) << name << " cut at " << place;
    }
    scratch.Write(name, sound);
  }
  EXPECT_TRUE(ArraysNear(ReadPart(scratch, 4, 0, 4), whole, 0));
}

TEST(Checkpoint, NothingFollowsAManifestsChecksum) {
  const Scratch scratch;
  WriteHalves(scratch, Array(DType::kFloat32, {4}));
  const std::string sound = ReadTextFile(scratch.Path("manifest.textproto"), 1 << 20);
  for (const std::string& text :
       {sound + "step: 9\n", sound.substr(0, sound.size() - 1) + " seed: 1"}) {
    scratch.Write("manifest.textproto", text);
    EXPECT_THAT([&] { ReadManifest(scratch.folder()); }, IsDamaged("does not match its checksum"));
  }
  scratch.Write("manifest.textproto", sound + "\r\n");
  EXPECT_EQ(ReadManifest(scratch.folder()).files_size(), 2);
}

TEST(Checkpoint, AManifestMustHoldTogether) {
  const Scratch scratch;
  const Manifest sound = WriteHalves(scratch, Array(DType::kFloat32, {4}));
  const auto with = [&](const std::function<void(Manifest&)>& change) {
    Manifest manifest = sound;
    change(manifest);
    WriteManifest(scratch.folder(), manifest);
    return [&] { ReadPart(scratch, 4, 0, 4); };
  };
  EXPECT_THAT(with([](Manifest& m) { m.mutable_files(0)->set_name("../0.safetensors"); }),
              IsDamaged("is not in its folder"));
  EXPECT_THAT(with([](Manifest& m) { m.mutable_files(0)->clear_checksums(); }),
              IsDamaged("number of checksums"));
  EXPECT_THAT(with([](Manifest& m) { m.mutable_tilings(0)->mutable_tiles(1)->set_size(0, 3); }),
              IsDamaged("outside its tensor"));
  EXPECT_THAT(with([](Manifest& m) { m.mutable_tilings(0)->mutable_tiles()->RemoveLast(); }),
              IsDamaged("do not make up"));
  // These two have as many elements as the tensor, but leave some out.
  for (const int64_t begin : {0, 1}) {
    const auto move = [=](Manifest& m) {
      m.mutable_tilings(0)->mutable_tiles(1)->set_begin(0, begin);
    };
    EXPECT_THAT(with(move), IsDamaged("tiles overlap"));
  }
  EXPECT_THAT(with([](Manifest& m) { m.set_step(INT64_MAX); }), IsDamaged("out of range"));
  EXPECT_THAT(with([](Manifest& m) { m.set_epoch_rows(1); }), IsDamaged("place in the data"));
  EXPECT_THAT(with([](Manifest& m) { m.set_steps_at_loss_scale(INT32_MAX); }),
              IsDamaged("out of range"));
  EXPECT_THAT(with([](Manifest& m) { m.mutable_parameters(0)->set_shape(0, 8); }),
              IsDamaged("no tiling of its shape"));
}

TEST(Checkpoint, ANewerVersionIsRefusedAsSuch) {
  const Scratch scratch;
  scratch.Write("manifest.textproto", "version: 3\nnovelty: 1\n");
  EXPECT_THAT([&] { ReadManifest(scratch.folder()); }, IsRefusedWith("format version 3"));
}

TEST(CheckpointFolder, KeepsTheNewestAndNoDraftsAndLeavesOtherFilesAlone) {
  const Scratch scratch;
  scratch.Write("step-3", "");
  std::string unfinished;
  {
    const CheckpointFolder folder(scratch.folder());
    for (const int64_t step : {9, 10, 100'000'000}) folder.Publish(folder.NewDraft(), step);
    folder.KeepNewest(2);
    unfinished = folder.NewDraft();
    EXPECT_THAT([&] { const CheckpointFolder second(scratch.folder()); },
                IsRefusedWith("another job"));
  }
  EXPECT_THAT(CheckpointFolder(scratch.folder()).Steps(), ElementsAre(100'000'000, 10));
  EXPECT_FALSE(std::filesystem::exists(unfinished));
  EXPECT_TRUE(std::filesystem::exists(scratch.Path("step-3")));
}

}  // namespace
}  // namespace partita
