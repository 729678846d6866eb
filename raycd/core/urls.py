"""Removes credentials and signatures from URLs before they are stored or shown."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote, urlsplit

# "user:" that no port number follows. A password with an unescaped / ? # or space would end the
# authority for a parser, yet the error about that URL must not show it.
_PASSWORD = r"""[^\s/:?"\[]*:(?!\d+(?![^\s/?#"',.:)]) | \s)(?:(?!://)[^"\n])*?@"""
_LEADING_PASSWORD = re.compile(rf"\A{_PASSWORD}", re.VERBOSE)
# Delimits a URL, less its scheme, in prose or in a JSON string.
_URL = re.compile(
    rf"""(?<=\w://)
    (?:{_PASSWORD})? (?:[^\s/?]*@)?
    (?: (?:(?!://)[^?"\n])*(?=\?[\w.%-]+=)  # before a query, a path may have spaces
      | (?:(?!://)[^?"\s])* )
    (?:\?(?:\\. | [^\s"'] | '(?=[^\s,.:)\]"]))*)?""",
    re.VERBOSE,
)


def redact_urls(text: str) -> str:
    """Remove the userinfo and the query from every URL in `text`, which may be JSON."""
    if "@" not in text and "?" not in text:
        return text
    return _URL.sub(lambda match: _redact_url(match[0]), text)


def _redact_url(url: str) -> str:
    """Redact one URL that lacks its scheme and "://"."""
    # Quoted, so that urlsplit neither rejects nor drops any character.
    quoted = quote(_LEADING_PASSWORD.sub("", url), safe=":/?#@", errors="surrogatepass")
    parts = urlsplit(f"//{quoted}", allow_fragments=False)
    return unquote(parts.netloc.rpartition("@")[2] + parts.path, errors="surrogatepass")
