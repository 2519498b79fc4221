"""How a reply to the model is cut to `tool.reply_tokens`, and encoded."""

from ripo_jax.environments.tool import Reply
from ripo_jax.models.tokenizer import Tokenizer


def encoded(reply: Reply, tokenizer: Tokenizer, limit: int) -> list[int]:
    """One that stands inside the answer, in its tool's markup."""
    text = tokenizer.encode_plain(_encodable(reply.text, limit))[:limit]
    return tokenizer.encode_continuation(reply.before) + text + tokenizer.encode_continuation(reply.after)


def shortened(reply: str, tokenizer: Tokenizer, limit: int) -> str:
    """One that becomes a turn of the chat."""
    text = _encodable(reply, limit)
    tokens = tokenizer.encode_plain(text)
    return text if len(tokens) <= limit else tokenizer.decode(tokens[:limit])


def _encodable(text: str, limit: int) -> str:
    """A huge reply is cut before it is encoded. Half a surrogate pair, as JSON may hold, cannot be encoded at all."""
    return text[: 64 * limit].encode(errors="replace").decode()
