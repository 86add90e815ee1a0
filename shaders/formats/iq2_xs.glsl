// IQ2_XS: once repacked, IQ3_S with 512 entries of eight magnitudes.
#include "formats/iq3_s.glsl"
