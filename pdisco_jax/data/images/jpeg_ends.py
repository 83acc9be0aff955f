"""Tells a JPEG that only lacks its end marker, as phones' panoramas do, from one that is cut short."""

import io
import re

from PIL import Image

JPEG_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_FILLER = bytes(range(1, 255)) * 16


def with_end_marker(encoded: bytes) -> bytes:
    """The file, ended after its last scan. Raises OSError unless the scans hold every pixel."""
    if encoded.endswith(_END):
        return encoded
    with Image.open(file := io.BytesIO(encoded)) as image:
        is_progressive = bool(image.info.get("progressive"))
        # Restarts, tables and further scans belong to the picture.
        marker = re.compile(rb"\xff[^\x00\xd0-\xd7\xc4\xda\xdb\xdd\xff]").search(encoded, file.tell())
    if marker and marker[0] == _END:
        return encoded
    scans = encoded[: marker.start() if marker else None].rstrip(b"\0")

    def pixels(tail: bytes) -> bytes:
        with Image.open(io.BytesIO(scans + tail)) as image:
            image.draft(None, None if is_progressive else (1, 1))  # its last scans show only at full size
            return image.tobytes()

    if pixels(_END) != pixels(_FILLER + _END):  # A decoder that has every pixel never reads the filler.
        raise OSError("it is cut short")
    return scans + _END
