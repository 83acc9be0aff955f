"""Image files: decoding, colour and recognising copies."""
