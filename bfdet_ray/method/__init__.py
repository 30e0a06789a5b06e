"""The paper as plain tensor functions. Boxes are (x1, y1, x2, y2) in pixels; vectors have unit length."""
