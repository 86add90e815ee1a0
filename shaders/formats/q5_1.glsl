// Q5_1: Q4_1 with a fifth bit in each code.
#include "formats/q4_1.glsl"
