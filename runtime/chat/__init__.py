"""Conversations as text: messages in; reasoning, content and tool calls out."""
