"""A conversation, as every stage and instrument holds it."""

from typing import Any, NotRequired, TypedDict


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    weight: NotRequired[int]
    """0 on an assistant's turn that is context only."""


type Chat = list[Message]


def as_chat(prompt: str | Chat) -> Chat:
    """Bare text is one turn of the user's."""
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def transcript(chat: Chat) -> str:
    """A prompt as a person or a rater reads it. One turn is its bare text."""
    if len(chat) == 1:
        return chat[0]["content"]
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in chat)
