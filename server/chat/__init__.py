"""One request type and one event stream. Everything about text happens here, once, for every dialect."""

from paceline.server.chat.record import Record
from paceline.server.chat.reply import Choice, Reply, collect
from paceline.server.chat.request import Call, ChatRequest, Image, Message, Tool
from paceline.server.chat.service import Chat

__all__ = ["Call", "Chat", "ChatRequest", "Choice", "Image", "Message", "Record", "Reply", "Tool", "collect"]
