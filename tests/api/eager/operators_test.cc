#include <algorithm>
#include <numeric>

#include "api/eager/compiled.h"
#include "tests/api/eager/fixture.h"
#include "tests/support/samples.h"

namespace partita::eager {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using Values = std::vector<Value>;

Tensor SomeCodes() {
  const Sample sample = InfoOf("Quantize").Samples()[0];
  return ApplyMany("Quantize", {Tensor(RandomInputs("Quantize", sample)[0])}, sample.attributes)[0];
}

// Tensor's constructor would make int64 of FP8's codes.
Tensor OfTheSameType(const Array& array, const Device& device) {
  if (array.dtype() != DType::kUInt8) return Tensor(array, device);
  const Tensor codes = SomeCodes();
  const Tensor part = codes.Reshaped({codes.size()}).Rows(0, array.size()).Reshaped(array.shape());
  part.Write(array);
  return part.Copy(device);
}

TEST_F(EagerTest, EveryOperatorAgreesWithItsCompiledFormAndItsReference) {
  for (const std::string& op : RegisteredOps()) {
    // They read private operands, which only the passes before them can make.
    if (op == "ExpertsGrad" || op == "ExpertsWeightGrad") continue;
    for (const Sample& plain : InfoOf(op).Samples()) {
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
        const std::optional<Sample> sample =
            dtype == DType::kFloat32 ? plain : WithFloatType(op, plain, dtype);
        if (!sample) continue;
        const Call call = CallOf(op, *sample);
        SCOPED_TRACE(Describe(call));
        // Only CPUs compute in float64.
        const Device device = devices_[dtype == DType::kFloat64 ? devices_.size() - 1 : 0];
        const std::vector<Array> arrays = RandomInputs(op, *sample);
        std::vector<Tensor> inputs;
        for (const Array& array : arrays)
          inputs.push_back(OfTheSameType(array, devices_[inputs.size() % devices_.size()]));
        const CheckResult result = Check(op, inputs, sample->attributes, {device});
        EXPECT_EQ(result.mismatch, "");
        std::vector<Array> expected = EvaluateReference(call, arrays);
        while (InfoOf(op).IsPrivate(expected.size() - 1)) expected.pop_back();
        ASSERT_EQ(result.outputs.size(), expected.size());
        // Some samples have 16-bit operands of their own, and FP8's codes are worked on as bf16.
        const DType first = call.inputs[0].dtype;
        const DType own = first == DType::kUInt8 ? DType::kBFloat16 : first;
        const double tolerance = ToleranceOf(IsHalf(own) ? own : dtype);
        for (size_t i = 0; i < expected.size(); ++i)
          EXPECT_TRUE(ArraysNear(result.outputs[i].ToArray(), expected[i], tolerance));
      }
    }
  }
}

TEST_F(EagerTest, CopiesAndViewsOfCodesStayBytes) {
  const Tensor codes = SomeCodes();
  ASSERT_EQ(codes.dtype(), DType::kUInt8);
  EXPECT_TRUE(SameBits(codes.Copy(), codes.ToArray()));
  EXPECT_TRUE(SameBits(codes.Rows(0, codes.shape()[0]), codes.ToArray()));
  EXPECT_EQ(codes.Reshaped({codes.size()}).bytes(), codes.bytes());
}

TEST_F(EagerTest, Add) {
  const Tensor a = Random({42}, 1), b = Random({42}, 2);
  const CheckResult result = Check("Add", {a, b});
  EXPECT_EQ(result.mismatch, "");
  for (int i = 0; i < 42; ++i)
    EXPECT_FLOAT_EQ(ValuesOf(result.outputs[0])[i], ValuesOf(a)[i] + ValuesOf(b)[i]);
}

TEST_F(EagerTest, Convolution) {
  const Tensor x = Random({4, 3, 16, 16}, 1), w = Random({8, 3, 3, 3}, 2);
  const CheckResult result = Check(
      [](const Values& in) { return Values{Conv(in[0], in[1], {{1, 1}, {1, 1}, {0, 0}, {0, 0}})}; },
      {x, w});
  EXPECT_EQ(result.mismatch, "");
  ASSERT_THAT(result.outputs[0].shape(), ElementsAre(4, 8, 14, 14));
  const std::vector<double> image = ValuesOf(x.Rows(3, 1)), filter = ValuesOf(w.Rows(7, 1));
  double last = 0;
  for (int tap = 0; tap < 27; ++tap)
    last += filter[tap] * image[tap / 9 * 256 + (13 + tap / 3 % 3) * 16 + 13 + tap % 3];
  EXPECT_NEAR(ValuesOf(result.outputs[0]).back(), last, 1e-5);
}

TEST_F(EagerTest, SumOfSquares) {
  const Tensor x = Random({2, 3, 4}, 1);
  const CheckResult result = Check(
      [](const Values& in) { return Values{Reshape(ReduceSum(in[0] * in[0], {0, 1, 2}), {1})}; },
      {x});
  EXPECT_EQ(result.mismatch, "");
  const std::vector<double> values = ValuesOf(x);
  EXPECT_THAT(ValuesOf(result.outputs[0]),
              ElementsAre(DoubleNear(
                  std::inner_product(values.begin(), values.end(), values.begin(), 0.0), 1e-5)));
}

TEST_F(EagerTest, BatchNormUpdatesItsStatistics) {
  // Channel c holds 0 in the first image and 2 (c + 1) in the second.
  std::vector<double> pixels(2 * 3 * 25);
  for (int c = 0; c < 3; ++c) std::fill_n(&pixels[75 + 25 * c], 25, 2 * (c + 1));
  const Function batch_norm = [](const Values& in) {
    const BatchStatistics batch = StatisticsOfBatch(in[0]);
    in[0].builder().Update(in[3], in[3] * 0.9 + batch.mean * 0.1);
    in[0].builder().Update(in[4], in[4] * 0.9 + batch.variance * 0.1);
    return Values{BatchNorm(in[0], in[1], in[2], batch, 1e-5, /*from_batch=*/true)};
  };
  std::vector<Tensor> inputs = {Tensor(Array::FromDoubles({2, 3, 5, 5}, pixels, DType::kFloat32)),
                                Tensor::Filled({3}, 2), Tensor::Filled({3}, 10),
                                Tensor::Filled({3}, 0), Tensor::Filled({3}, 1)};
  const CheckResult result = Check(batch_norm, inputs);
  EXPECT_EQ(result.mismatch, "");
  const auto are = [](auto... values) { return ElementsAre(DoubleNear(values, 1e-5)...); };
  EXPECT_THAT(ValuesOf(result.inputs[3]), are(0.1, 0.2, 0.3));
  EXPECT_THAT(ValuesOf(result.inputs[4]), are(1.0, 1.3, 1.8));
  EXPECT_NEAR(ValuesOf(result.outputs[0]).front(), 8, 1e-4);
  EXPECT_NEAR(ValuesOf(result.outputs[0]).back(), 12, 1e-4);
  EXPECT_THAT(ValuesOf(inputs[3]), are(0, 0, 0));

  inputs[0] = Random({2, 3, 5, 5}, 1);
  EXPECT_EQ(Check(batch_norm, inputs).mismatch, "");
}

TEST_F(EagerTest, ConcatOntoAnotherDevice) {
  const Tensor a = Random({200, 300}, 1, devices_[1]), b = Random({300, 300}, 2, devices_[1]);
  const CheckResult result = Check("Concat", {a, b}, {{"axis", 0}}, {devices_[0]});
  EXPECT_EQ(result.mismatch, "");
  EXPECT_EQ(result.outputs[0].device(), devices_[0]);
  EXPECT_TRUE(SameBits(result.outputs[0].Rows(0, 200), a.ToArray()));
  EXPECT_TRUE(SameBits(result.outputs[0].Rows(200, 300), b.ToArray()));
}

TEST_F(EagerTest, SplitBySizesThatAreTensors) {
  const Tensor x = Random({100}, 1);
  const Device host = devices_[devices_.size() - 1];
  const std::vector<Tensor> sizes = {Tensor::Filled({1}, 20, DType::kInt64, host),
                                     Tensor::Filled({}, 80, DType::kInt64, host)};
  for (const Arguments& arguments :
       {Arguments{{"axis", 0}, {"sizes", sizes}},
        Arguments{{"axis", Tensor::Filled({}, 0, DType::kInt64)},
                  {"sizes", Array::FromInts({2}, {20, 80}, DType::kInt32)}}}) {
    const CheckResult result = Check("Split", {x}, arguments);
    EXPECT_EQ(result.mismatch, "");
    ASSERT_EQ(result.outputs.size(), 2);
    EXPECT_TRUE(SameBits(result.outputs[0], x.Rows(0, 20).ToArray()));
    EXPECT_TRUE(SameBits(result.outputs[1], x.Rows(20, 80).ToArray()));
  }
  EXPECT_EQ(sizes[0].device(), host);
  EXPECT_REFUSED(ApplyMany("Split", {x}, {{"axis", 0}, {"sizes", x}}), "must hold integers");
}

TEST_F(EagerTest, TotalsThatWorkInPlaceStayApartAndLeaveTheirInputs) {
  const Function totals = [](const Values& in) {
    GraphBuilder& builder = in[0].builder();
    return Values{builder.Apply("AddSquares", {in[0], in[1]}),
                  builder.Apply("AddSquares", {in[0], in[2]})};
  };
  const CheckResult result = Check(totals, {Tensor::Filled({1}, 1, DType::kFloat64),
                                            Tensor::Filled({2}, 2), Tensor::Filled({2}, 3)});
  EXPECT_EQ(result.mismatch, "");
  EXPECT_THAT(ValuesOf(result.outputs[0]), ElementsAre(9));
  EXPECT_THAT(ValuesOf(result.outputs[1]), ElementsAre(19));
  EXPECT_THAT(ValuesOf(result.inputs[0]), ElementsAre(1));
}

TEST_F(EagerTest, TheCheckerNamesWhatDiffers) {
  const Tensor x = Tensor::Filled({2}, 1);
  double traces = 0;
  EXPECT_THAT(
      Check([&](const Values& in) { return Values{in[0], in[0] + ++traces}; }, {x}).mismatch,
      HasSubstr("output 1 has 2 eagerly and 3 compiled, at element 0"));
  const Function update = [&](const Values& in) {
    in[0].builder().Update(in[0], in[0] * ++traces);
    return Values{in[0]};
  };
  EXPECT_THAT(Check(update, {x}).mismatch, HasSubstr("input 0 has 3 eagerly and 4 compiled"));
}

TEST_F(EagerTest, ACompiledFunctionRunsAgainOnOtherTensorsAndSeeds) {
  const Function function = [](const Values& in) {
    return Values{Dropout(Unary("Relu", MatMul(in[0], in[1]) + 1.0), 0.5, 0)};
  };
  const Compiled compiled(function, {{DType::kFloat32, {5, 8}}, {DType::kFloat32, {8, 6}}},
                          devices_[1]);
  for (int seed = 0; seed < 3; ++seed) {
    const std::vector<Tensor> inputs = {Random({5, 8}, seed), Random({8, 6}, seed + 10)};
    const Tensor output = compiled.Run(inputs, seed)[0];
    EXPECT_EQ(output.device(), devices_[1]);
    EXPECT_TRUE(
        ArraysNear(output.ToArray(), eager::Run(function, inputs, {}, seed)[0].ToArray(), 1e-5));
  }
  EXPECT_REFUSED(compiled.Run({Random({5, 8}, 1), Random({8, 7}, 1)}), "input 1 is float32[8,7]");
}

TEST_F(EagerTest, BadCallsAreRefusedWithTheirCause) {
  const Tensor x = Random({2, 3}, 1), none = x.Rows(0, 0);
  EXPECT_REFUSED(Apply("Plus", {x, x}), "no operator named 'Plus'");
  EXPECT_REFUSED(Apply("Add", {x, Random({2}, 1)}), "[2,3]");
  EXPECT_REFUSED(Apply("Softmax", {x}), "axis");
  EXPECT_REFUSED(Apply("Split", {x}, {{"axis", 0}, {"sizes", Shape{1, 1}}}), "use ApplyMany");
  EXPECT_REFUSED(Apply("ReduceSum", {none}, {{"axes", Shape{0}}}), "no elements");
  EXPECT_THAT(Apply("Neg", {none}).shape(), ElementsAre(0, 3));
  EXPECT_TRUE(SameBits(Apply("Concat", {none, x}, {{"axis", 0}}), x.ToArray()));
  for (const std::string& op : RegisteredOps()) EXPECT_THROW(ApplyMany(op, {}), InputError) << op;
}

}  // namespace
}  // namespace partita::eager
