#include "frontend/hf/families.h"

#include <algorithm>

namespace partita::hf {
namespace {

Family Gemma3Text() {
  return {.model_type = "gemma3_text",
          .architectures = {"Gemma3ForCausalLM", "Gemma3TextModel"},
          .build = BuildDecoder,
          .defaults = {.vocabulary = 262'208,
                       .positions = 131'072,
                       .width = 2304,
                       .inner_width = 9216,
                       .layers = 26,
                       .heads = 8,
                       .key_heads = 4,
                       .head_width = 256,
                       .activation = "gelu_pytorch_tanh",
                       .tied = true,
                       .padding_token = 0,
                       .window = 4096,
                       .query_scalar = 256},
          .traits = {.activation_key = "hidden_activation",
                     .biases = Biases::kAttentionByKey,
                     .windowed = WindowedLayers::kByPattern,
                     .scales_embedding = true,
                     .norms_add_one = true,
                     .norms_heads = true,
                     .norms_branch_ends = true,
                     .has_two_rotaries = true,
                     .may_cap_logits = true,
                     .may_be_bidirectional = true}};
}

Family Gemma3WithVision() {
  Family family = Gemma3Text();
  family.model_type = "gemma3";
  family.architectures = {"Gemma3ForConditionalGeneration"};
  family.names = {.prefix = "language_model.model.",
                  .other_prefix = "model.language_model.",
                  .other_head = "language_model.lm_head.weight",
                  .vision = {"*vision_tower.*", "*multi_modal_projector.*"}};
  family.text_section = "text_config";
  family.traits.may_cap_logits = false;  // transformers applies the cap only in a text model.
  return family;
}

}  // namespace

const std::vector<Family>& Families() {
  static const std::vector<Family> families = {
      {.model_type = "gpt2",
       .architectures = {"GPT2LMHeadModel", "GPT2Model"},
       .build = BuildGpt2,
       .names = {.prefix = "transformer."}},
      {.model_type = "llama",
       .architectures = {"LlamaForCausalLM", "LlamaModel", "LLaMAForCausalLM"},
       .build = BuildDecoder,
       .traits = {.biases = Biases::kAttentionAndMlpByKey}},
      {.model_type = "mistral",
       .architectures = {"MistralForCausalLM", "MistralModel"},
       .build = BuildDecoder,
       .defaults = {.positions = 131'072, .inner_width = 14'336, .key_heads = 8, .window = 4096},
       .traits = {.windowed = WindowedLayers::kAllUnlessListed}},
      {.model_type = "qwen2",
       .architectures = {"Qwen2ForCausalLM", "Qwen2Model"},
       .build = BuildDecoder,
       .defaults = {.vocabulary = 151'936,
                    .positions = 32'768,
                    .inner_width = 22'016,
                    .key_heads = 32,
                    .window = 4096},
       .traits = {.biases = Biases::kQueryKeyValue, .windowed = WindowedLayers::kLastIfSwitchedOn}},
      {.model_type = "qwen3",
       .architectures = {"Qwen3ForCausalLM", "Qwen3Model"},
       .build = BuildDecoder,
       .defaults = {.vocabulary = 151'936,
                    .positions = 32'768,
                    .inner_width = 22'016,
                    .key_heads = 32,
                    .head_width = 128,
                    .window = 4096},
       .traits = {.biases = Biases::kAttentionByKey,
                  .windowed = WindowedLayers::kLastIfSwitchedOn,
                  .norms_heads = true}},
      {.model_type = "gemma2",
       .architectures = {"Gemma2ForCausalLM", "Gemma2Model"},
       .build = BuildDecoder,
       .defaults = {.vocabulary = 256'000,
                    .positions = 8192,
                    .width = 2304,
                    .inner_width = 9216,
                    .layers = 26,
                    .heads = 8,
                    .key_heads = 4,
                    .head_width = 256,
                    .activation = "gelu_pytorch_tanh",
                    .tied = true,
                    .padding_token = 0,
                    .window = 4096,
                    .score_cap = 50,
                    .logit_cap = 30,
                    .query_scalar = 256},
       .traits = {.activation_key = "hidden_activation",
                  .biases = Biases::kAttentionByKey,
                  .windowed = WindowedLayers::kEveryOther,
                  .scales_embedding = true,
                  .norms_add_one = true,
                  .norms_branch_ends = true,
                  .may_cap_scores = true,
                  .may_cap_logits = true,
                  .may_be_bidirectional = true}},
      Gemma3Text(),
      Gemma3WithVision(),
      {.model_type = "phi3",
       .architectures = {"Phi3ForCausalLM", "Phi3Model"},
       .build = BuildDecoder,
       .defaults = {.vocabulary = 32'064,
                    .positions = 4096,
                    .width = 3072,
                    .inner_width = 8192,
                    .epsilon = 1e-5,
                    .padding_token = 32'000,
                    .original_positions = 4096},
       .traits = {.windowed = WindowedLayers::kAll,
                  .joins_projections = true,
                  .drops_branch_ends = true,
                  .may_rotate_part = true,
                  .yarn_is_longrope = true}},
  };
  return families;
}

const Family* FindFamily(std::string_view model_type) {
  const auto found = std::ranges::find(Families(), model_type, &Family::model_type);
  return found == Families().end() ? nullptr : &*found;
}

}  // namespace partita::hf
