"""The endpoint `local`: a small language model that llama.cpp serves from a child process."""

from aiquery.endpoints.embedded.model import DEFAULT_MODEL, EmbeddedModel

__all__ = ["DEFAULT_MODEL", "EmbeddedModel"]
