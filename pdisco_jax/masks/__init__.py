"""From tokens to objects' boxes, and from part maps to the pixels of a mask."""
