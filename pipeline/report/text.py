"""Users' text, made fit for a document."""

import re

# XML forbids these even as character references, and an agent's stderr may hold any of them.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def writable(document: str) -> bytes:
    return _UNWRITABLE.sub(lambda found: ascii(found[0])[1:-1], document).encode()
