// Q3_K: Q6_K with codes of three bits. Repacking widens its 6-bit scales to bytes.
#include "formats/q6_k.glsl"
