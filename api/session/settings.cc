#include "api/session/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <set>
#include <type_traits>
#include <utility>

namespace partita {
namespace {

// A setting's values, as they would follow its flag. None if it is not set.
using Values = std::vector<std::string>;

template <typename T>
Values Print(const T& value) {
  return {fmt::to_string(value)};
}

template <typename T>
Values Print(const std::optional<T>& value) {
  return value ? Print(*value) : Values();
}

Values Print(const Values& values) { return values; }

Values Print(const std::array<double, 2>& pair) {
  return {fmt::to_string(pair[0]), fmt::to_string(pair[1])};
}

Values Print(const std::map<std::string, int64_t>& dims) {
  Values values;
  for (const auto& [name, extent] : dims) values.push_back(fmt::format("{}={}", name, extent));
  return values;
}

// Each of these returns whether it could.
template <typename T>
  requires std::is_arithmetic_v<T>
bool Parse(const Values& values, T& number) {
  if (values.size() != 1) return false;
  const char* end = values[0].data() + values[0].size();
  const std::from_chars_result result = std::from_chars(values[0].data(), end, number);
  return result.ec == std::errc() && result.ptr == end;
}

bool Parse(const Values& values, bool& flag) {
  flag = values == Print(true);
  return values == Print(flag);
}

template <typename T>
bool Parse(const Values& values, std::optional<T>& value) {
  value.reset();
  return values.empty() || Parse(values, value.emplace());
}

bool Parse(const Values& values, Values& list) {
  list = values;
  return true;
}

bool Parse(const Values& values, std::array<double, 2>& pair) {
  return values.size() == 2 && Parse({values[0]}, pair[0]) && Parse({values[1]}, pair[1]);
}

bool Parse(const Values& values, std::map<std::string, int64_t>& dims) {
  dims.clear();
  return std::ranges::all_of(values, [&](const std::string& value) {
    const size_t equals = value.rfind('=');
    return equals != std::string::npos &&
           Parse({value.substr(equals + 1)}, dims[value.substr(0, equals)]);
  });
}

// One row of the table, bound to a field of the options. Ranks must agree on every one.
struct Setting {
  std::string name;  // Its flag, without the dashes.
  std::function<Values()> print;
  std::function<bool(const Values&)> parse;  // Only if checkpoints keep it.
  // A kept value lapses if a resumed run is given another value for this setting.
  std::string goes_with;
};

Setting Agreed(std::string name, const auto& value) {
  return {std::move(name), [values = Print(value)] { return values; }};
}

Setting Kept(std::string name, auto& field, std::string goes_with = "") {
  return {std::move(name), [&field] { return Print(field); },
          [&field](const Values& values) { return Parse(values, field); }, std::move(goes_with)};
}

template <typename Enum>
Setting KeptChoice(std::string name, Enum& field, const std::map<Enum, std::string>& words) {
  return {std::move(name), [&field, words] { return Values{words.at(field)}; },
          [&field, words](const Values& values) {
            for (const auto& [choice, word] : words) {
              if (values != Values{word}) continue;
              field = choice;
              return true;
            }
            return false;
          }};
}

template <typename Enum>
std::map<Enum, std::string> WordsFor(std::string (*name_of)(Enum), std::vector<Enum> choices) {
  std::map<Enum, std::string> words;
  for (const Enum choice : choices) words[choice] = name_of(choice);
  return words;
}

std::map<std::optional<DType>, std::string> TokenTypes() {
  std::map<std::optional<DType>, std::string> words = {{std::nullopt, "auto"}};
  for (int type = 0; type <= static_cast<int>(DType::kBool); ++type)
    words[static_cast<DType>(type)] = NameOf(static_cast<DType>(type));
  return words;
}

// The names and values of those that are kept are part of the checkpoints' format.
std::vector<Setting> SettingsOf(RunOptions& run, TrainOptions& train) {
  using Decay = LearningRate::Decay;
  using Labels = DataOptions::Labels;
  using Optimizer = JobOptions::Optimizer;
  JobOptions& job = run.job;
  Hyperparameters& numbers = train.hyperparameters;
  LearningRate& rate = numbers.learning_rate;
  return {
      Kept("batch", job.model.batch),
      Kept("seq", job.model.sequence),
      Kept("dim", job.model.dims),
      KeptChoice("loss", job.loss.kind,
                 WordsFor(NameOfLoss, {LossKind::kCrossEntropy, LossKind::kMse, LossKind::kModel})),
      Kept("label-smoothing", job.loss.label_smoothing, "loss"),
      Kept("class-axis", job.class_axis, "loss"),
      KeptChoice("labels", train.data.options.labels,
                 {{std::nullopt, "auto"}, {Labels::kShift, "shift"}, {Labels::kKeep, "keep"}}),
      KeptChoice("token-type", train.data.options.token_type, TokenTypes()),
      Kept("as-exported", job.model.as_exported),
      Kept("dropout", job.model.dropout),
      Kept("freeze", job.model.freeze),
      Kept("unfreeze", job.model.unfreeze),
      KeptChoice("precision", job.precision,
                 WordsFor(NameOfPrecision,
                          {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64})),
      Kept("tf32", job.tf32),
      Kept("deterministic", job.deterministic),

      KeptChoice("optimizer", job.optimizer,
                 {{Optimizer::kSgd, "sgd"}, {Optimizer::kAdamW, "adamw"}}),
      Kept("momentum", job.momentum, "optimizer"),
      Kept("betas", numbers.betas),
      Kept("eps", numbers.epsilon),
      Kept("weight-decay", numbers.weight_decay),
      Kept("no-decay", job.no_decay),
      Kept("clip", job.clip),
      Kept("lr", rate.peak),
      KeptChoice(
          "lr-schedule", rate.decay,
          {{Decay::kConstant, "constant"}, {Decay::kLinear, "linear"}, {Decay::kCosine, "cosine"}}),
      Kept("warmup", rate.warmup_steps),
      Kept("decay-steps", rate.decay_steps),
      Kept("min-lr", rate.least),

      Kept("steps", train.steps, "epochs"),
      Kept("epochs", train.epochs, "steps"),
      Kept("shuffle", train.shuffle),
      Kept("eval-every", train.eval_every),
      Kept("checkpoint-every", train.checkpoints.every),
      Kept("checkpoint-keep", train.checkpoints.keep),

      Agreed("seed", run.seed),
      Agreed("weights", run.weights),
      Agreed("plan", run.planning.plan_file),
      Agreed("strategy", ToString(run.planning.search.strategy)),
      Agreed("cluster", run.planning.cluster),
      Agreed("network", run.planning.network_gbit),
      Agreed("without overlap", !run.planning.overlap),
      Agreed("without fusion", !job.fuse),
      Agreed("eval-data", train.eval_paths),
      Agreed("save", train.save_file),
      Agreed("trace", train.trace_file),
      Agreed("checkpoint", train.checkpoints.folder),
      Agreed("resume", train.checkpoints.resume),
  };
}

std::string Show(const Values& values) {
  return values.empty() ? "none" : fmt::to_string(fmt::join(values, ","));
}

}  // namespace

Facts AgreedSettings(RunOptions run, TrainOptions train) {
  Facts facts;
  for (const Setting& setting : SettingsOf(run, train))
    facts.emplace_back("--" + setting.name, Show(setting.print()));
  return facts;
}

SettingValues KeptSettings(RunOptions run, TrainOptions train) {
  SettingValues kept;
  for (const Setting& setting : SettingsOf(run, train)) {
    if (setting.parse) kept[setting.name] = setting.print();
  }
  return kept;
}

void AdoptSettings(const SettingValues& kept, const Ranks& ranks, RunOptions& run,
                   TrainOptions& train) {
  const SettingValues defaults = KeptSettings({}, {});
  const SettingValues own = KeptSettings(run, train);
  std::set<std::string> replaced;
  for (const auto& [name, values] : kept) {
    if (!own.contains(name))
      throw InputError("{}: keeps a setting {:?} that this partita lacks; upgrade partita",
                       train.checkpoints.folder, name);
    const bool is_given = train.given.contains(name) || own.at(name) != defaults.at(name);
    if (is_given && own.at(name) != values) replaced.insert(name);
  }
  std::string adopted;
  for (const Setting& setting : SettingsOf(run, train)) {
    const std::string& name = setting.name;
    if (!kept.contains(name) || kept.at(name) == own.at(name)) continue;
    const std::string value = Show(kept.at(name));
    if (replaced.contains(name) || replaced.contains(setting.goes_with)) {
      ranks.Say(fmt::format("--{} is now {}, in place of the checkpoint's {}", name,
                            Show(own.at(name)), value));
    } else if (setting.parse(kept.at(name))) {
      adopted += fmt::format(" --{}={}", name, value);
    } else {
      throw InputError("{}: keeps {} for --{}, which this partita cannot read; give that flag",
                       train.checkpoints.folder, value, name);
    }
  }
  if (!adopted.empty()) ranks.Say("The run keeps its settings:" + adopted);
}

}  // namespace partita
