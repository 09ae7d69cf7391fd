"""Markdown escaping and number formatting."""

import re

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Streamlit finds emoji codes, links and arrows after it has undone the escapes.
_STILL_MARKUP = re.compile(r"(:(?=\S)|@|www(?=\.)|[-<>~](?=[-=>]))")
# A command's quoted names may hold backticks of their own.
_CODE = re.compile(r"""(`ood-pipeline (?:'[^'\n]*'|"'"|[^`'"\n])+`|`[^`\n]+`(?!ood-pipeline ))""")
_WORD_JOINER = "\u2060"

MISSING = "–"


def plain(text: str) -> str:
    """Escape text so that Streamlit's Markdown shows it literally, on one line."""
    joined = _STILL_MARKUP.sub(rf"\1{_WORD_JOINER}", " ".join(text.split()))
    return _PUNCTUATION.sub(r"\\\g<0>", joined)


def prose(message: str) -> str:
    """Escape a message for Markdown, keeping its `code` spans."""
    return "".join(
        _code(part[1:-1]) if place % 2 else re.sub(r"\S+", lambda word: _word(word[0]), part)
        for place, part in enumerate(_CODE.split(message))
    )


def percent(share: float | None, digits: int = 2) -> str:
    """A fraction as a percentage."""
    return MISSING if share is None else f"{share:.{digits}%}"


def count(number: int) -> str:
    """Format an integer with thousands separators."""
    return f"{number:,}"


def value(score: float) -> str:
    """Format a score to five significant digits."""
    return f"{score:.5g}"


def p_value(chance: float) -> str:
    """Format a p-value to two significant digits, as `detect` does."""
    return f"{max(chance, 1e-99):.2g}"


def _word(text: str) -> str:
    """Escape a word. A flag becomes code, since escaped text would copy with a hidden character."""
    flag = re.fullmatch(r"(--[a-z][a-z-]*)([,.:;]?)", text)
    return f"`{flag[1]}`{flag[2]}" if flag else plain(text)


def _code(text: str) -> str:
    """Wrap text in a code span, with enough backticks to enclose those inside it."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"
