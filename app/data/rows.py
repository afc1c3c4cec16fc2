"""The kinds of row, whatever the file and its columns were like."""

from typing import Any, NamedTuple

UNLABELLED = -100

# As chat templates take it: a role (system, user, assistant or tool), text content, and perhaps tool calls.
Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # The places of the messages that are learnt.
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None  # for the chat template

    def with_answer(self, answer: Message) -> "Conversation":
        """These messages as the prompt of `answer`."""
        return Conversation([*self.messages, answer], [len(self.messages)], self.tools, self.variables)


class Preference(NamedTuple):
    prompt: Conversation
    chosen: Message
    rejected: Message


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]


class Segments(NamedTuple):
    pieces: list[tuple[str, bool]]  # Each text, and whether it is learnt.


class BadAnswer:
    """A row that is marked as one not to imitate."""


Row = Conversation | Preference | Text | Tokens | Segments | BadAnswer


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
