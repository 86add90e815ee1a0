// IQ3_XXS: once repacked, IQ3_S with 256 entries of four magnitudes.
#include "formats/iq3_s.glsl"
