"""Short chat templates with the habits of well-known ones, and small tokenizers for them."""

from dataclasses import dataclass

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers, processors

# Trims, writes its own BOS and a dated system turn, and ends a tool call with another token.
LLAMA3 = r"""
{%- macro head(who) %}{{ '<|start_header_id|>' ~ who ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token ~ head('system') ~ 'Date: ' ~ day | default('1 May') ~ '\n' }}
{%- for tool in tools or [] %}{{ tool | tojson ~ '\n' }}{% endfor %}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}
{{- '<|eot_id|>' }}
{%- for m in messages if m.role != 'system' %}
  {%- if 'tool_calls' in m %}
    {{- head('assistant') ~ m.tool_calls[0].function | tojson ~ '<|eom_id|>' }}
  {%- elif m.role == 'tool' %}{{ head('ipython') ~ m.content | tojson ~ '<|eot_id|>' }}
  {%- else %}{{ head(m.role) + m.content | trim + '<|eot_id|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}
"""

# Keeps reasoning only after the last prompt, and gives the last reply a block even if it is empty.
QWEN3 = r"""
{%- set last = namespace(prompt=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.prompt = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set parts = m.content.split('</think>') %}
    {%- set inline = parts[0].replace('<think>', '') if parts | length > 1 else '' %}
    {%- set thought = m.reasoning_content | default(inline) | trim %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > last.prompt and (thought or loop.last) %}
      {{- '<think>\n' ~ thought ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') }}
    {%- for call in m.tool_calls %}{{ '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}
    {%- endfor %}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<result>' + m.content + '</result>' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
"""

_GEMMA_TURNS = r"""
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if loop.index is odd != (m.role == 'user') %}{{ raise_exception('take turns') }}{% endif %}
  {{- '<start_of_turn>' ~ {'user': 'user', 'assistant': 'model'}[m.role] ~ '\n' }}
  {%- if loop.first and messages[0].role == 'system' %}{{ messages[0].content ~ '\n\n' }}{% endif %}
  {{- m.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
"""
# Gemma 2 refuses a system turn, and Gemma 3 puts it into the first prompt.
GEMMA2 = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
GEMMA2 += _GEMMA_TURNS

# Has no header for replies. Tools go before the last prompt, and so does the system turn, but only
# if that prompt is the last turn.
MISTRAL = r"""
{%- set prompts = messages | selectattr('role', 'eq', 'user') | list %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- if tools and m is sameas prompts[-1] %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
    {{- '[INST] ' }}
    {%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content ~ '\n\n' }}
    {%- endif %}
    {{- m.content + '[/INST]' }}
  {%- elif m.tool_calls %}{{ '[TOOL_CALLS]' ~ m.tool_calls[0].function | tojson ~ eos_token }}
  {%- elif m.role == 'tool' %}{{ '[RESULTS]' ~ m.content ~ ' ' ~ m.tool_call_id ~ '[/RESULTS]' }}
  {%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
  {%- endif %}
{%- endfor %}
"""

# Passes over roles that it does not know, and ends the whole conversation with the EOS.
PHI = r"""
{%- for m in messages if m.role in ['system', 'user', 'assistant'] %}
  {{- '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}
{%- endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}
"""

# Has no end token: the next turn's first token ends a reply, and after a call that is another.
GLM = r"""
{{- tools | tojson if tools }}
{%- for m in messages %}
  {{- '<|' ~ m.role ~ '|>' ~ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt }}
"""

# Gives reasoning a turn of its own, which it drops once an answer follows.
GPT_OSS = r"""
{{- tools | tojson if tools }}
{%- for m in messages %}
  {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
  {%- if m.thinking and not later | rejectattr('tool_calls') | list %}
    {{- '<|assistant|>' ~ m.thinking ~ '<|end|>' }}
  {%- endif %}
  {{- '<|' ~ m.role ~ '|>' }}
  {{- m.tool_calls[0].function.name ~ '<|call|>' if m.tool_calls else m.content ~ '<|end|>' }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt }}
"""

# Drops the reasoning of every reply, and opens the block in the generation prompt.
DEEPSEEK_R1 = r"""
{%- for m in messages if m.role != 'system' %}
  {{- '<|' ~ m.role ~ '|>' ~ m.content.split('</think>')[-1] }}
  {{- eos_token if m.role == 'assistant' }}
{%- endfor %}
{{- '<|assistant|><think>\n' if add_generation_prompt }}
"""


@dataclass(frozen=True)
class Family:
    template: str | None
    bos: str | None
    eos: str
    special: str
    end: str = ""  # Of a reply.
    strips: bool = False  # Whether its special tokens swallow the space after them.

    def tokenizer(self):
        """A token for each byte, and a few for pairs that lie across the edges of replies."""
        merges = [("Ċ", "Ċ"), ("Ġ", "y"), ("e", "s")]
        words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        core = tokenizers.Tokenizer(
            tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges)
        )
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens([token for token in (self.bos, self.eos) if token])
        core.add_special_tokens(
            [tokenizers.AddedToken(token, rstrip=self.strips) for token in self.special.split()]
        )
        core.add_tokens(["<think>", "</think>"])
        if self.bos:
            core.post_processor = processors.TemplateProcessing(
                f"{self.bos} $A", special_tokens=[(self.bos, core.token_to_id(self.bos))]
            )
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token=self.bos,
            eos_token=self.eos,
            chat_template=self.template and self.template.strip(),
        )


_LLAMA_TOKENS = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>"
_MISTRAL_TOKENS = "[INST] [/INST] [TOOLS] [/TOOLS] [TOOL_CALLS] [RESULTS] [/RESULTS]"
_PHI_TOKENS = "<|system|> <|user|> <|assistant|> <|end|>"
_GEMMA_TOKENS = "<start_of_turn> <end_of_turn>"
FAMILIES = {
    "llama3": Family(LLAMA3, "<|begin_of_text|>", "<|end_of_text|>", _LLAMA_TOKENS, "<|eot_id|>"),
    "qwen3": Family(QWEN3, None, "<|im_end|>", "<|im_start|>", "<|im_end|>"),
    "gemma2": Family(GEMMA2, "<bos>", "<eos>", _GEMMA_TOKENS, "<end_of_turn>"),
    "gemma3": Family(_GEMMA_TURNS, "<bos>", "<eos>", _GEMMA_TOKENS, "<end_of_turn>"),
    "mistral": Family(MISTRAL, "<s>", "</s>", _MISTRAL_TOKENS, "</s>"),
    "phi": Family(PHI, "<s>", "<|endoftext|>", _PHI_TOKENS, "<|end|>", strips=True),
}
BASE = Family(None, "<s>", "</s>", f"{_PHI_TOKENS} <|tool|> <|call|>")
