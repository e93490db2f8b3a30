"""Hides secrets in text. Every error and every line of the log passes through here."""

import os
import re

HIDDEN = "***"
SHORTEST_SECRET = 8
"""A variable's value that is shorter than this would match ordinary words."""

_SECRET_VARIABLE = re.compile(r"(SECRET|TOKEN|PASSWORD|(ACCESS|API|SECRET|ACCOUNT)_KEY)$")
_SECRET_NAME = (
    r"secret(?:[-_]?access)?(?:[-_]?key)?|passw(?:or)?d|signature|credential|(?:api|access)[-_]?key"
    r"|(?:hf|hub|auth|access|session|security)[-_]?token|(?<![a-z0-9][-_])(?<![a-z0-9])token"
)
# Each hides what follows its first group. The bounds keep the time linear in the text's length.
_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password may hold anything, so it reaches to the last "@". A port is no password.
        r"(://)[^\s/:\[]{0,256}:(?!\d{1,5}(?![\w+])).{0,2048}(?=@)",
        r"(://)(?:[^\s:]{0,256}:\S{0,2048}|[^\s/]{1,2048})(?=@)",
        # A message may have cut the URL short before its "@".
        r"(://)[^\s/:\[]{1,256}:(?!\d{1,5}(?![\w+])|\s|port\b)\S+",
        # The scheme may be mistyped or missing.
        r"(\w:)(?!//)[^\s@]\S{0,2048}(?=@[\w\[])",
        r"(://[^\s?#]{0,2048}[?#])\S*[^\s'\".,;:)\]]",
        rf"((?:{_SECRET_NAME})(?:=['\"]?|['\"]: ['\"]))[^\s'\"&]+",
        r"(\bBearer )[\w.~+/=-]{8,}",
        r"(\bhf_)[a-z0-9]{30,}",
    )
)


def redacted(text: str) -> str:
    """Without URLs' credentials and queries, tokens, or the values of secret variables."""
    secrets = (value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text
