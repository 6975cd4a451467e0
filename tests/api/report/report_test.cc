#include "api/report/report.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "io/file.h"

namespace partita {
namespace {

using Json = nlohmann::json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

Job SmallLlama(int64_t batch) {
  const std::string path = testing::TempDir() + "/config.json";
  WriteFileAtomically(path, R"({"model_type": "llama", "vocab_size": 64, "hidden_size": 32,
      "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2})");
  return LoadJob({.load = ModelFile(path), .model = {.batch = batch, .sequence = 16}});
}

// What a browser takes for the data: it ends at the first closing tag.
std::string DataText(const std::string& page) {
  const size_t start = page.find('>', page.find(R"(<script id="data")")) + 1;
  return page.substr(start, page.find("</script", start) - start);
}

struct Reported {
  PlanResult result;
  std::string text;
  Json data;
};

Reported Report(const Job& job, const Cluster& cluster, const SearchOptions& search) {
  const PlanRequest request = MakeRequest(job, {.search = search}, cluster);
  const PlanResult result = FindPlan(request);
  const std::string text = DataText(ReportPage(job, request, result));
  return {result, text, Json::parse(text)};
}

Cluster Preset(const std::string& name, int devices) {
  return ChooseCluster({.cluster = name, .devices = devices});
}

void ExpectLanesMatchThePrediction(const Reported& report) {
  const Prediction& prediction = report.result.prediction;
  ASSERT_EQ(report.data["timeline"].size(), prediction.ranks.size());
  int64_t last_end = 0;
  for (size_t s = 0; s < prediction.ranks.size(); ++s) {
    const Json& lane = report.data["timeline"][s];
    int64_t busy = 0, end = 0;
    for (const Json& span : lane["spans"]) {
      EXPECT_GE(span[0].get<int64_t>(), end) << "spans overlap on stage " << s;
      end = span[1];
      busy += end - span[0].get<int64_t>();
    }
    for (const Json& stretch : lane["stretches"]) {
      for (const Json& time : stretch[2]) busy += time.get<int64_t>();
    }
    // Each end of a span is rounded to a nanosecond.
    const RankPrediction& rank = prediction.ranks[s];
    EXPECT_NEAR(busy, 1e9 * (rank.compute_seconds + rank.traffic_seconds),
                20.0 * report.result.plan.microbatches)
        << "stage " << s;
    last_end = std::max(last_end, end);
  }
  EXPECT_NEAR(last_end, 1e9 * prediction.step_seconds, 1);
}

TEST(Report, NamesStayText) {
  const std::string name = R"(</script><!--<script>"'\@SCRIPT@)";
  Job job = SmallLlama(2);
  job.model.path = job.step.operators[0].name = name + "\xff\u2028";
  const Reported report = Report(job, Preset("cpu", 1), {});
  EXPECT_THAT(report.text, Not(HasSubstr("<")));
  EXPECT_EQ(report.data["summary"]["model"], name + "\ufffd\u2028");
  EXPECT_EQ(report.data["blocks"][0]["operators"][0]["name"], name + "\ufffd\u2028");
}

TEST(Report, LanesLeaveOutExactlyTheBubble) {
  const Job job = SmallLlama(16);
  for (const char* preset : {"cpu", "h100"}) {
    for (const char* schedule : {"gpipe", "1f1b", "zero-bubble"}) {
      for (const int interleave : {1, 2}) {
        SCOPED_TRACE(testing::Message() << preset << " " << schedule << " " << interleave);
        ExpectLanesMatchThePrediction(Report(job, Preset(preset, 4),
                                             {.strategy = ParseStrategy("grid:dp=2,pp=2"),
                                              .microbatches = 4,
                                              .schedule = ParseSchedule(schedule),
                                              .interleave = interleave}));
      }
    }
  }
}

TEST(Report, AStageIsAsSlowAndAsSmallAsItsWeakestDevice) {
  Cluster cluster = Preset("h100", 4);
  cluster.other_devices = {{3, 1, Preset("a100-40gb", 1).device}};
  const Reported report = Report(SmallLlama(16), cluster,
                                 {.strategy = ParseStrategy("grid:dp=2,pp=2"), .microbatches = 4});
  ExpectLanesMatchThePrediction(report);
  EXPECT_EQ(report.data["stages"][0]["limitBytes"], cluster.device.memory_bytes);
  EXPECT_EQ(report.data["stages"][1]["limitBytes"], cluster.DeviceOf(3).memory_bytes);
  for (const Json& stage : report.data["stages"]) {
    double total = 0;
    for (const Json& bytes : stage["memory"]) total += bytes.get<double>();
    EXPECT_EQ(total, stage["peakBytes"]);
  }
}

TEST(Report, ManyMicrobatchesAreMergedAndLoseNoTime) {
  const Reported report = Report(SmallLlama(20'000), Preset("h100", 2),
                                 {.strategy = ParseStrategy("grid:pp=2"), .microbatches = 20'000});
  EXPECT_FALSE(report.data["timeline"][0]["stretches"].empty());
  EXPECT_LT(report.text.size(), 2'000'000);
  ExpectLanesMatchThePrediction(report);
}

TEST(Report, BlocksHoldEveryOperatorAndCollectiveOnce) {
  const Job job = SmallLlama(16);
  const Reported report =
      Report(job, Preset("h100", 8),
             {.strategy = ParseStrategy("grid:dp=2,tp=2,pp=2,zero=3"), .microbatches = 4});
  std::multiset<std::string> listed, all;
  std::map<std::pair<int, std::string>, int64_t> counts, predicted;
  for (const Json& block : report.data["blocks"]) {
    for (const Json& op : block["operators"]) {
      listed.insert(op["name"].get<std::string>());
      if (op["name"] != "layers.1.mlp.up_proj/MatMul") continue;
      EXPECT_THAT(op["splits"].get<std::vector<std::string>>(), ElementsAre("batch", "tensor"));
      EXPECT_THAT(op["weights"][0]["zero"].get<std::vector<int>>(), ElementsAre(3, 0));
    }
    for (const Json& row : block["collectives"]) {
      counts[{block["stage"].get<int>(), row["kind"].get<std::string>()}] +=
          row["count"].get<int>();
      if (row["axes"].empty()) continue;
      EXPECT_EQ(row["ranks"], 1 << row["axes"].size());
    }
  }
  for (const Operator& op : job.step.operators) all.insert(op.name);
  for (int s = 0; s < 2; ++s) {
    for (const auto& [kind, count] : report.result.prediction.ranks[s].traffic_counts)
      predicted[{s, std::string(NameOf(kind))}] = count;
  }
  EXPECT_TRUE(all.contains("layers.1.mlp.up_proj/MatMul"));
  EXPECT_EQ(listed, all);
  EXPECT_EQ(counts, predicted);
}

}  // namespace
}  // namespace partita
