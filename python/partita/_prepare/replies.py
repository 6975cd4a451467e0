"""Finds the assistant's replies in the text that a chat template writes.

A reply is what the model must write itself: it starts where the template's generation prompt
stops, and ends with the token that closes the turn. Both are learnt from a sample conversation.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from partita._errors import Error
from partita._prepare.formats import Message

Span = tuple[int, int]
# From messages, tools, and whether to add the generation prompt.
Render = Callable[[list[Message], list[Any] | None, bool], str]

_WORDS = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
SAMPLE = [
    {"role": "user", "content": "FirstPrompt"},
    {"role": "assistant", "content": "FirstReply"},
    {"role": "user", "content": "SecondPrompt"},
    {"role": "assistant", "content": "SecondReply"},
]


def _shared_start(one: str, other: str) -> str:
    pairs = zip(_WORDS.findall(one), _WORDS.findall(other), strict=False)
    return "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def answer_of(reply: Message) -> str:
    """Its text, less what templates trim or move."""
    return str(reply["content"].rpartition("</think>")[2].strip())


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


class ReplyFinder:
    def __init__(self, render: Render, added_token: re.Pattern[str], eos: str | None) -> None:
        self._render, self._added_token = render, added_token
        parts = re.split("|".join(turn["content"] for turn in SAMPLE), render(SAMPLE, None, False))
        if len(parts) != len(SAMPLE) + 1:
            raise Error("the chat template does not write each turn's text once")
        _, before_reply, after_reply, _, after_last = parts
        opening = render(SAMPLE[:1], None, True).partition(SAMPLE[0]["content"])[2]
        # What stands before every reply. The generation prompt may go on, as with "<think>".
        self._header = _shared_start(opening, before_reply)
        self.lead_in = opening[len(self._header) :]
        # Mistral's closes every prompt instead, even one that no reply follows.
        self._header_opens_replies = self._header not in render(SAMPLE[:1], None, False)
        common = _shared_start(after_reply, after_last)
        inner_end = self._leading_token(after_reply) or common.rstrip() or common
        self.end = self._leading_token(after_last) or inner_end
        if eos and eos in common:  # It may be the second of two closing tokens, as in Cohere's.
            inner_end = self.end = "".join(common.partition(eos)[:2])
        if not self._header or not inner_end:
            raise Error("the chat template does not mark where each reply starts and ends")
        # Where the next turn's first token is what ends a reply, the last reply lacks it.
        self._missing_end = "" if after_last.startswith(self.end) else self.end
        self._missing_end_of_call = self._missing_end
        self._trailer = after_last.removeprefix(self.end)
        self._ends = list(dict.fromkeys([inner_end, self.end]))
        self._scans_tools = False

    def _leading_token(self, text: str) -> str:
        found = self._added_token.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def missing_end(self, last: Message) -> str:
        return self._missing_end_of_call if "tool_calls" in last else self._missing_end

    def try_tools(self, messages: list[Message], tools: list[Any]) -> None:
        """Learns how a call ends, and whether calls can be scanned, from a sample.

        Its turns start with a prompt, a call and its result.
        """
        if self._missing_end:
            called, answered = (self._render(messages[:turns], tools, False) for turns in (2, 3))
            if answered.startswith(called) and (
                end := self._leading_token(answered[len(called) :])
            ):
                self._missing_end_of_call = end
                self._ends.append(end)
        text = self._render(messages, tools, False) + self._missing_end
        self._scans_tools = self._scan(text, messages) == self._replay(text, messages, tools, False)

    def find(self, text: str, messages: list[Message], tools: list[Any] | None) -> list[Span]:
        """The span of each reply in `text`, which is the whole conversation as rendered."""
        said = "\0".join(strings_in([messages, tools]))
        quotes_marks = any((mark.strip() or mark) in said for mark in [self._header, *self._ends])
        has_calls = any("tool_calls" in turn for turn in messages)
        can_scan = not quotes_marks and (self._scans_tools or not has_calls)
        scanned = self._scan(text, messages) if can_scan else None
        return scanned or self._replay(text, messages, tools, quotes_marks)

    def _after_lead_in(self, text: str, start: int) -> int:
        return start + len(_shared_start(self.lead_in, text[start : start + len(self.lead_in)]))

    def _any_end(self, *others: str) -> str:
        return "|".join(map(re.escape, [*self._ends, *others]))

    def _end_after(self, text: str, start: int, *other_ends: str) -> int | None:
        found = re.compile(self._any_end(*other_ends)).search(text, start)
        return found.end() if found else None

    def _scan(self, text: str, messages: list[Message]) -> list[Span] | None:
        """In one pass, if every reply has its header and its end, and nothing else has one."""
        replies = [turn for turn in messages if turn["role"] == "assistant"]
        headers = list(re.finditer(re.escape(self._header), text))
        if len(headers) != len(replies):
            return None
        spans = []
        limits = [header.start() for header in headers[1:]] + [len(text)]
        for reply, header, limit in zip(replies, headers, limits, strict=True):
            start = self._after_lead_in(text, header.end())
            end = self._end_after(text, start)
            if end is None or end > limit:
                return None
            if "tool_calls" not in reply and answer_of(reply) not in text[start:end]:
                return None
            spans.append((start, end))
        return spans

    def _replay(
        self, text: str, messages: list[Message], tools: list[Any] | None, quotes_marks: bool
    ) -> list[Span]:
        """By rendering the conversation as it stood before and after each reply."""
        spans: list[Span] = []
        for index, reply in enumerate(messages):
            if reply["role"] != "assistant":
                continue
            so_far = self._render(messages[: index + 1], tools, False).removesuffix(self._trailer)
            so_far += self.missing_end(reply)
            if index == 0:  # No template renders an empty conversation.
                found = re.search(f"{re.escape(answer_of(reply))}\\s*({self._any_end()})", text)
                prompt = text[: found.start()] if found else so_far
            else:
                prompt = self._render(messages[:index], tools, True).removesuffix(self.lead_in)
            start = self._end_of_prompt(text, prompt)
            is_next_header = self._header_opens_replies and prompt.endswith(self._header)
            if spans and is_next_header and not quotes_marks:
                # Counting would mislead where dropped reasoning had a header of its own.
                # The header's start may be the end of the reply before.
                at = text.find(self._header, max(0, spans[-1][1] - len(self._header) + 1))
                start = at + len(self._header) if at >= 0 else None
            end = None
            if start is not None and start >= (spans[-1][1] if spans else 0):
                as_last = so_far[self._end_of_prompt(so_far, prompt) or len(so_far) :]
                end = self._end_of_reply(text, start, reply, as_last)
            if start is None or end is None:
                raise Error(f"turn {index + 1} cannot be found in what the chat template writes")
            spans.append((self._after_lead_in(text, start), end))
        return spans

    def _last_token(self, text: str) -> list[str]:
        return [token for token in self._added_token.findall(text)[-1:] if text.endswith(token)]

    def _end_of_prompt(self, text: str, prompt: str) -> int | None:
        if text.startswith(prompt):
            return len(prompt)
        # Earlier turns were rewritten, but the mark that ends the prompt is as often among them.
        marks = [self._header] if prompt.endswith(self._header) else self._last_token(prompt)
        for mark in marks or _WORDS.findall(prompt)[-1:]:
            for found in islice(re.finditer(re.escape(mark), text), prompt.count(mark) - 1, None):
                return found.end()
        return None

    def _end_of_reply(self, text: str, start: int, reply: Message, as_last: str) -> int | None:
        if as_last and text.startswith(as_last, start):
            return start + len(as_last)
        # It was rewritten when it became an earlier turn.
        if "tool_calls" in reply:
            return self._end_after(text, start, *self._last_token(as_last))
        answer = answer_of(reply)
        found = text.find(answer, start)
        if found < 0 or self._header in text[start:found]:
            return None
        return self._end_after(text, found + len(answer))
