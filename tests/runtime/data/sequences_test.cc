#include "io/safetensors.h"
#include "runtime/data/dataset.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Ints = std::vector<int64_t>;
using Tensors = std::map<std::string, Ints>;
using Repeated = ModelTraits::RepeatedLabels;

constexpr int64_t kNo = -100;

// Rows of four tokens, for a causal model unless a test says otherwise.
class SequencesTest : public testing::Test {
 protected:
  static std::map<std::string, Array> ArraysOf(Tensors tensors) {
    tensors.emplace("input_ids", Ints{1, 2, 3, 4});
    std::map<std::string, Array> arrays;
    for (const auto& [name, values] : tensors)
      arrays[name] = Array::FromInts({std::ssize(values) / 4, 4}, values, DType::kInt8);
    return arrays;
  }

  Dataset Open(const Tensors& tensors) const {
    WriteSafetensors(scratch_.Path("data"), ArraysOf(tensors));
    return {{scratch_.Path("data")}, fields_, options_, model_};
  }
  Ints Labels(const Tensors& tensors) const {
    return Open(tensors).Read("labels", Ints{0}).ToInts();
  }
  auto Opening(const Tensors& tensors) const {
    return [=, this] { Open(tensors); };
  }

  void TakeDocuments() {
    fields_.push_back({.name = "position_ids",
                       .dtype = DType::kInt64,
                       .row_shape = {4},
                       .limit = 9,
                       .derived = DataField::Derived::kPosition});
    fields_.push_back({.name = "starts",
                       .dtype = DType::kInt64,
                       .row_shape = {4},
                       .derived = DataField::Derived::kDocumentStart});
  }
  // The positions, the documents' starts and the labels.
  static std::vector<Ints> Marks(const Dataset& data) {
    std::vector<Ints> marks;
    for (const char* name : {"position_ids", "starts", "labels"})
      marks.push_back(data.Read(name, Ints{0}).ToInts());
    return marks;
  }

  Scratch scratch_;
  std::vector<DataField> fields_ = {{"input_ids", DType::kInt64, {4}, 9},
                                    {"labels", DType::kInt64, {4}, 9, true}};
  DataOptions options_;
  ModelTraits model_{Repeated::kShift, /*is_causal=*/true};
};

TEST_F(SequencesTest, LabelsThatRepeatTheIdsOrAreAbsentAreTheNextTokens) {
  const Tensors repeated = {{"labels", {kNo, kNo, 3, 4}}};
  EXPECT_THAT(Labels(repeated), ElementsAre(kNo, 3, 4, kNo));
  EXPECT_THAT(Open(repeated).notices(), ElementsAre(HasSubstr("are shifted")));
  EXPECT_THAT(
      Dataset::InMemory(ArraysOf(repeated), fields_, model_).Read("labels", Ints{0}).ToInts(),
      ElementsAre(kNo, 3, 4, kNo));
  EXPECT_THAT(Labels({}), ElementsAre(2, 3, 4, kNo));
  EXPECT_THAT(Open({}).notices(), ElementsAre(HasSubstr("no labels")));
  EXPECT_THAT(Opening({{"targets", {2, 3, 4, 5}}}),
              IsRefusedWith("no tensor 'labels'", "'targets'"));
  EXPECT_THAT(Opening({{"labels", {1, kNo, kNo, kNo}}}), IsRefusedWith("is -100"));
}

TEST_F(SequencesTest, OtherLabelsStayWhereTheyAre) {
  EXPECT_THAT(Labels({{"labels", {2, 3, 4, 5}}}), ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(Open({{"labels", {2, 3, 4, 5}}}).notices(), IsEmpty());
  EXPECT_THAT(Labels({{"labels", {1, 2, 3, 5}}}), ElementsAre(1, 2, 3, 5));
  model_ = {};
  EXPECT_THAT(Labels({{"labels", {1, 2, 3, 4}}}), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Opening({}), IsRefusedWith("no tensor 'labels'"));
}

TEST_F(SequencesTest, TheUserDecidesWhereTheModelIsInDoubt) {
  const Tensors repeated = {{"labels", {1, 2, 3, 4}}};
  model_ = {Repeated::kRefuse};
  EXPECT_THAT(Opening(repeated), IsRefusedWith("`labels=shift`", "`labels=keep`"));
  options_.labels = DataOptions::Labels::kKeep;
  EXPECT_THAT(Labels(repeated), ElementsAre(1, 2, 3, 4));
  options_.labels = DataOptions::Labels::kShift;
  EXPECT_THAT(Labels(repeated), ElementsAre(2, 3, 4, kNo));
}

TEST_F(SequencesTest, NoLabelIsShiftedTwice) {
  model_ = {.is_causal = true, .shifts_labels = true};
  EXPECT_THAT(Labels({{"labels", {1, 2, 3, 4}}}), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Opening({{"labels", {2, 3, 4, 5}}}), IsRefusedWith("would shift them again"));
}

TEST_F(SequencesTest, WhatTheLossCannotSeeIsLetThrough) {
  EXPECT_THAT(Labels({{"attention_mask", {1, 1, 1, 0}}, {"position_ids", {0, 1, 2, 1}}}),
              ElementsAre(2, 3, kNo, kNo));
  EXPECT_THAT(Labels({{"attention_mask", {1, 1, 0, 0}}, {"labels", {2, 3, kNo, kNo}}}),
              ElementsAre(2, 3, kNo, kNo));
  EXPECT_THAT(Labels({{"completion_mask", {0, 0, 1, 1}}, {"labels", {kNo, kNo, 3, 4}}}),
              ElementsAre(kNo, 3, 4, kNo));
}

TEST_F(SequencesTest, AModelThatLeaksTakesOneDocumentInARow) {
  model_.document_leak = "its state runs on";
  EXPECT_THAT(Labels({{"attention_mask", {1, 1, 1, 0}}}), ElementsAre(2, 3, kNo, kNo));
  EXPECT_THAT(Opening({{"attention_mask", {0, 1, 1, 1}}}), IsRefusedWith("its state runs on"));
  EXPECT_THAT(Opening({{"position_ids", {0, 1, 0, 1}}}), IsRefusedWith("its state runs on"));
}

TEST_F(SequencesTest, WhatWouldChangeTheResultIsRefused) {
  EXPECT_THAT(Opening({{"attention_mask", {0, 1, 1, 1}}}),
              IsRefusedWith("'attention_mask' holds 0", "pad on the right"));
  EXPECT_THAT(Opening({{"attention_mask", {1, 1, 0, 0}}, {"labels", {1, 2, 3, 4}}}),
              IsRefusedWith("position 2", "-100"));
  EXPECT_THAT(Opening({{"position_ids", {0, 1, 0, 1}}}),
              IsRefusedWith("'position_ids' holds 0 at position 2"));
  EXPECT_THAT(Opening({{"position_ids", {0, 1, 2, 3, 0, 1, 2, 3}}}),
              IsRefusedWith("'position_ids'", "[2,4]"));
  EXPECT_THAT(Opening({{"token_type_ids", {0, 1, 1, 1}}}), IsRefusedWith("'token_type_ids'"));
  EXPECT_THAT(Opening({{"loss_mask", {0, 1, 1, 1}}, {"labels", {2, 3, 4, 5}}}),
              IsRefusedWith("'loss_mask'", "-100"));
  model_ = {};
  EXPECT_THAT(Opening({{"attention_mask", {1, 1, 1, 0}}, {"labels", {5, kNo, kNo, kNo}}}),
              IsRefusedWith("export the model with that input"));
}

TEST_F(SequencesTest, ALabelDoesNotCrossIntoAnotherDocument) {
  fields_.push_back({"position_ids", DType::kInt64, {4}, 9});
  EXPECT_THAT(Labels({{"position_ids", {0, 1, 0, 1}}}), ElementsAre(2, kNo, 4, kNo));
  fields_.back() = {"attention_mask", DType::kBool, {4}};
  EXPECT_THAT(Labels({{"attention_mask", {0, 1, 1, 1}}}), ElementsAre(kNo, 3, 4, kNo));
}

TEST_F(SequencesTest, DocumentsFollowFromPositionsAndTheMask) {
  TakeDocuments();
  const std::vector<std::pair<Tensors, std::vector<Ints>>> cases = {
      {{}, {{0, 1, 2, 3}, {0, 0, 0, 0}, {2, 3, 4, kNo}}},
      {{{"position_ids", {5, 7, 0, 1}}}, {{5, 7, 0, 1}, {0, 0, 2, 2}, {2, kNo, 4, kNo}}},
      {{{"attention_mask", {0, 1, 1, 0}}}, {{0, 0, 1, 0}, {0, 1, 1, 3}, {kNo, 3, kNo, kNo}}},
      {{{"attention_mask", {1, 1, 2, 2}}}, {{0, 1, 0, 1}, {0, 0, 2, 2}, {2, kNo, 4, kNo}}},
      {{{"attention_mask", {0, 0, 1, 1}}, {"position_ids", {-1, 0, 2, 3}}},
       {{0, 1, 2, 3}, {0, 0, 2, 2}, {kNo, kNo, 4, kNo}}},
      {{{"attention_mask", {1, 0, 1, 1}}, {"position_ids", {0, 1, 0, 1}}, {"labels", {5, 6, 7, 8}}},
       {{0, 0, 0, 1}, {0, 1, 2, 2}, {5, kNo, 7, 8}}},
  };
  for (const auto& [tensors, marks] : cases) EXPECT_EQ(Marks(Open(tensors)), marks);

  const std::string tokens = scratch_.Write("tokens.txt", "\1\2\3\4\5");
  EXPECT_EQ(Marks({{tokens}, fields_}),
            (std::vector<Ints>{{0, 1, 2, 3}, {0, 0, 0, 0}, {2, 3, 4, 5}}));
  EXPECT_FALSE(MarksDocuments({tokens}));
  EXPECT_TRUE(MarksDocuments({tokens, scratch_.Path("data")}));
  Open({{"attention_mask", {1, 1, 1, 1}}, {"position_ids", {0, 1, 2, 3}}});
  EXPECT_FALSE(MarksDocuments({scratch_.Path("data")}));
}

TEST_F(SequencesTest, PaddingIsNeitherTaughtNorCounted) {
  EXPECT_EQ(Open({}).RealTokens(Ints{0}), std::nullopt);
  TakeDocuments();
  const Dataset padded = Open({{"attention_mask", {1, 1, 0, 0}}, {"labels", {1, 2, 3, 4}}});
  EXPECT_THAT(padded.Read("labels", Ints{0}).ToInts(), ElementsAre(2, kNo, kNo, kNo));
  EXPECT_THAT(padded.notices(), ElementsAre(HasSubstr("labels of padding")));
  EXPECT_EQ(padded.RealTokens(Ints{0, 0}), 4);
  const Tensors packed = {{"position_ids", {0, 1, 2, 0}}, {"labels", {kNo, 3, kNo, kNo}}};
  EXPECT_EQ(Open(packed).RealTokens(Ints{0}), 3);
}

TEST_F(SequencesTest, MarksThatDescribeNoDocumentsAreRefused) {
  TakeDocuments();
  EXPECT_THAT(Opening({{"attention_mask", {1, 0, 1, 1}}}),
              IsRefusedWith("position 2", "inside a document"));
  EXPECT_THAT(Opening({{"attention_mask", {0, 0, -9, -9}}}), IsRefusedWith("1 for a token"));
  EXPECT_THAT(Opening({{"position_ids", {0, 1, -1, 0}}}), IsRefusedWith("holds -1", "from 0"));
  EXPECT_THAT(Opening({{"position_ids", {0, 1, 2, 3, 0, 1, 2, 3}}}),
              IsRefusedWith("'position_ids'", "[2,4]"));
  EXPECT_THAT([&] { Marks(Open({{"position_ids", {7, 8, 9, 10}}})); },
              IsRefusedWith("'position_ids' holds 9"));
}

// So many files share the sample that each is looked at only at its two ends.
TEST_F(SequencesTest, ARowThatTheSampleMissesIsCheckedWhenItIsRead) {
  constexpr int64_t kRows = 10'000;
  const Array ids(DType::kUInt8, {kRows, 4});
  const Array labels(DType::kUInt8, {kRows, 4});
  labels.values<uint8_t>()[4 * 5000] = 7;
  WriteSafetensors(scratch_.Path("large"), {{"input_ids", ids}, {"labels", labels}});
  WriteSafetensors(scratch_.Path("small"), ArraysOf({}));
  std::vector<std::string> files(256, scratch_.Path("small"));
  files[0] = scratch_.Path("large");
  const Dataset data(files, fields_, options_, model_);
  EXPECT_THAT(data.notices(), testing::Contains(HasSubstr("small and 254 more")));
  EXPECT_THAT(data.Read("labels", Ints{4999}).ToInts(), ElementsAre(0, 0, 0, kNo));
  EXPECT_THAT([&] { data.Read("labels", Ints{5000}); },
              IsRefusedWith("row 5000", "store all rows alike"));
}

}  // namespace
}  // namespace partita
