// IQ2_S: once repacked, IQ3_S with 1024 entries of eight magnitudes.
#include "formats/iq3_s.glsl"
