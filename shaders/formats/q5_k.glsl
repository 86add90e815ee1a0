// Q5_K: Q4_K with a fifth bit in each code.
#include "formats/q4_k.glsl"
