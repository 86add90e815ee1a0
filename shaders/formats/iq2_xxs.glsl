// IQ2_XXS: once repacked, IQ3_S with 256 entries of eight magnitudes.
#include "formats/iq3_s.glsl"
