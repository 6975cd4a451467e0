"""Applies a chat template so that nothing in a conversation is lost unnoticed."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from partita._errors import Error, some_of
from partita._prepare.formats import Chat, Message
from partita._prepare.replies import SAMPLE, ReplyFinder, Span, answer_of

_REASONING = ("reasoning_content", "thinking", "reasoning")
# apply_chat_template would take these for its own arguments.
_RESERVED = {
    *("conversation", "messages", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}
_SYSTEM = {"role": "system", "content": "TheSystemTurn"}
_THOUGHT = {"role": "assistant", "content": "<think>\nTheThought\n</think>\n\nFirstReply"}
_HIDDEN_THINK_END = "</think\0>"
_CALL_ID = "123456789"  # Mistral's must have nine characters.
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "TheCall", "arguments": {}}}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "TheTool", "description": "A tool.", "parameters": _PARAMETERS},
    }
]
_SAMPLE_WITH_CALL: list[Message] = [
    SAMPLE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "TheTool", "tool_call_id": _CALL_ID, "content": "TheResult"},
    *SAMPLE[1:],
]


def _reasoning_of(reply: Message) -> str:
    inline = reply["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return str(next(filter(None, map(reply.get, _REASONING)), inline)).strip()


class Template:
    """One chat template, with one choice of its variables."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        options: dict[str, Any],
        added_token: re.Pattern[str],
        note: Callable[[str], None],
    ) -> None:
        if reserved := sorted(_RESERVED & options.keys()):
            raise Error(f"{some_of(reserved)} cannot be set as a variable of the chat template")
        self._tokenizer, self._source, self._options, self._note = tokenizer, source, options, note
        self._finder = ReplyFinder(self._render, added_token, tokenizer.eos_token)
        self.end = self._finder.end.strip()
        thought = self._attempt([SAMPLE[0], _THOUGHT]).partition(SAMPLE[0]["content"])[2]
        self._drops_all_reasoning = "TheThought" not in thought and "think>" not in thought
        year = time.strftime("%Y")
        self._reads_date = "strftime_now" in source and year in self._attempt(SAMPLE)
        self._writes_system = _SYSTEM["content"] in self._attempt([_SYSTEM, *SAMPLE])
        # Mistral's writes it into the last prompt, but only if no reply follows.
        before_reply = self._attempt([_SYSTEM, *SAMPLE[:3]], prompts=True)
        self._system_goes_last = _SYSTEM["content"] in before_reply.partition("FirstReply")[2]
        self._writes_tools = "TheTool" in self._attempt(SAMPLE, _TOOLS)
        with_call = self._attempt(_SAMPLE_WITH_CALL, _TOOLS)
        self._writes_calls, self._writes_results = "TheCall" in with_call, "TheResult" in with_call
        self._end_is_token = bool(added_token.search(self._finder.end))
        with suppress(Error):
            self._finder.try_tools(_SAMPLE_WITH_CALL, _TOOLS)

    def _render(self, messages: list[Message], tools: list[Any] | None, prompts: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=prompts,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Error(f"the chat template fails: {error}") from None
        return str(text)

    def _attempt(
        self, messages: list[Message], tools: list[Any] | None = None, prompts: bool = False
    ) -> str:
        with suppress(Error):
            return self._render(messages, tools, prompts)
        return ""

    def _with_system_in_prompt(self, messages: list[Message]) -> list[Message]:
        system, *turns = messages
        prompts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if not prompts:
            raise Error("the chat template has no system turn, and there is no prompt to hold it")
        if system["content"]:
            index, which = (
                (prompts[-1], "last") if self._system_goes_last else (prompts[0], "first")
            )
            content = f"{system['content']}\n\n{turns[index]['content']}"
            turns[index] = turns[index] | {"content": content}
            self._note(f"the template takes no system turn, so its text opens the {which} prompt")
        return turns

    def _render_whole(self, messages: list[Message], tools: list[Any] | None) -> str:
        *earlier, last = messages
        content = last["content"]
        # DeepSeek-R1's is written for inference, and takes even the last reply for an earlier one.
        if self._drops_all_reasoning and "</think>" in content:
            if "<think>" not in content:  # The generation prompt had opened it.
                content = self._finder.lead_in + content
            last = last | {"content": content.replace("</think>", _HIDDEN_THINK_END)}
        text = self._render([*earlier, last], tools, False).replace(_HIDDEN_THINK_END, "</think>")
        return text + self._finder.missing_end(last)

    def _require_tools(self, chat: Chat) -> None:
        has_calls = any("tool_calls" in turn for turn in chat.messages)
        has_results = any(turn["role"] == "tool" for turn in chat.messages)
        for what, is_lost in (
            ("tools", chat.tools and not self._writes_tools),
            ("tool calls", has_calls and not self._writes_calls),
            ("tool results", has_results and not self._writes_results),
        ):
            if is_lost:
                raise Error(
                    f"it has {what}, which the chat template does not write; "
                    "give one that does with --chat-template"
                )

    def apply(self, chat: Chat) -> tuple[str, list[Span]]:
        """The conversation's text, and the spans of it that are taught."""
        self._require_tools(chat)
        messages = chat.messages
        if messages[0]["role"] == "system" and not self._writes_system:
            messages = self._with_system_in_prompt(messages)
        text = self._render_whole(messages, chat.tools)
        later_systems = (turn["content"] for turn in messages[1:] if turn["role"] == "system")
        if any(content.strip() not in text for content in later_systems):
            raise Error("it has a system turn after its start, which the chat template leaves out")
        replies = (turn for turn in messages if turn["role"] == "assistant")
        found = zip(
            replies, self._finder.find(text, messages, chat.tools), chat.taught, strict=True
        )
        lessons = [(reply, span) for reply, span, is_taught in found if is_taught]
        for what, part_of in ("reasoning", _reasoning_of), ("text", answer_of):
            if any(part_of(reply) not in text[start:end] for reply, (start, end) in lessons):
                self._note(f"the template leaves out or changes the {what} of some replies")
        if any(not reply["content"].strip() and "tool_calls" not in reply for reply, _ in lessons):
            self._note("some replies are empty, which teaches the model to say nothing")
        if not self._end_is_token:
            self._note(f"replies end with {self._finder.end!r}, which is not a special token")
        if self._reads_date:
            self._note("the template reads today's date, so another day may give other tokens")
        return text, [span for _, span in lessons]
