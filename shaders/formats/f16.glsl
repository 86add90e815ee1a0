// F16: the codes are the weights, and go to the matrix units untouched.
#define UNSCALED

uint code_halves(Cell cell, uint pair) { return code_word(cell, pair); }
vec2 code_floats(Cell cell, uint pair) { return unpackHalf2x16(code_halves(cell, pair)); }
Scales cell_scales(Cell cell, uint quarter) { return Scales(vec2(1), vec2(0)); }
