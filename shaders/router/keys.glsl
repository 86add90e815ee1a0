// A key is a float reordered as an unsigned integer, so that the ranking is total: padding < NaN < −inf < … < +inf.
const uint PADDING_KEY = 0, NAN_KEY = 1, LOWEST_KEY = 0x007FFFFF;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000)

bool is_nan(float value) { return (floatBitsToUint(value) & 0x7FFFFFFF) > 0x7F800000; }

// A positive float gets its top bit set, and a negative one has all its bits flipped. This uses mix because for ?:
// NVIDIA's compiler makes branches, and then loads each logit only when the one before has arrived.
uint to_key(float value) {
    uint bits = floatBitsToUint(value);
    uint key = mix(bits | 0x80000000, ~bits, bits > 0x80000000);  // −0 ties with +0
    return mix(key, NAN_KEY, is_nan(value));
}

float from_key(uint key) { return uintBitsToFloat(key >= 0x80000000 ? key ^ 0x80000000 : ~key); }
