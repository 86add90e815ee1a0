// Expert weights as they lie on the device. vklab/kernels/layout.py puts them there, and has the drawing.
//
// A *strip* is 16 rows. A *step* is 64 columns. One step of a strip is 32 *cells*; cell c holds rows c / 4 and
// c / 4 + 8, and the 16 columns of *quarter* c % 4. Neighbouring cells are neighbours in memory.
// A cell has 16 *pairs* of weights: pair p is columns 2·(p / 2) and the next, of its row p % 2.
//
// weight = scale · code + offset. The format, plugged in as format.glsl, says how to get those from a cell's bits.
// Its sizes, such as CODE_BITS, are defined by `Format.defines` in vklab/moe/formats.py.
#extension GL_EXT_buffer_reference : require
#ifdef SHARES_ADDRESSES
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif
#if KEEPS_SUBNORMAL_HALVES
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4464], 4459, 16);  // DenormPreserve for 16 bits
#endif

layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Matrices { uvec4 vectors[]; };
layout(buffer_reference, buffer_reference_align = 8) restrict readonly buffer MatrixDoubles { uvec2 doubles[]; };
layout(buffer_reference, buffer_reference_align = 4) restrict readonly buffer MatrixWords { uint words[]; };

layout(constant_id = 20) const uint STEPS = 1;

// A cell's codes take CODE_BITS words. The low 2, 4 or 8 bits of each code fill whole vector loads. Codes of 3, 5 or 6
// bits keep the rest, their high bits, in another plane.
#if CODE_BITS < 4
#define CodeVector uvec2
#define CODE_VECTORS 1
#define HIGH_BITS (CODE_BITS - 2)
#else
#define CodeVector uvec4
#define CODE_VECTORS (CODE_BITS / 4)
#define HIGH_BITS (CODE_BITS % 4)
#endif
#define LOW_BITS (CODE_BITS - HIGH_BITS)

// Where a strip's planes start, in words.
const uint HIGH_PLANE = STEPS * 32 * LOW_BITS;
const uint FINE_PLANE = HIGH_PLANE + STEPS * 32 * HIGH_BITS;
const uint COARSE_PLANE = FINE_PLANE + STEPS * 4 * FINE_BYTES;
const uint GAIN_WORD = COARSE_PLANE + STEPS * (256 * COARSE_BYTES / BLOCK_WEIGHTS);
const uint STRIP_ALIGNMENT = CODE_BITS < 4 ? 4 : 32;
const uint STRIP_WORDS = (GAIN_WORD / STRIP_ALIGNMENT + 1) * STRIP_ALIGNMENT;

// `strip` counts through all experts. The first one follows the codebook, if the format has one.
#define ENTRY_WORDS ((ENTRY_WEIGHTS + 3) / 4)
uint strip_start(uint strip) { return CODEBOOK_ENTRIES * ENTRY_WORDS + strip * STRIP_WORDS; }

struct Cell {
    CodeVector codes[CODE_VECTORS];
    uvec2 high;
    uint fine;     // two bytes of scale for each of the two rows
    uvec2 coarse;  // COARSE_BYTES for each, which the whole block shares
#if CODEBOOK_ENTRIES
    Matrices codebook;
    uint quarter;
#endif
};

struct Scales {
    vec2 scale, offset;  // of the cell's two rows
};

// The element `index + on` of the weights, where `on` is a constant. A sum of 32 bits may wrap, so the compiler computes
// each one. With SHARES_ADDRESSES, loads with the same `index` share an address, and `on` goes into the instruction.
#ifdef SHARES_ADDRESSES
#define address_of(index, bytes) (uint64_t(matrices) + uint64_t((index) * (bytes)))
#define load_word(index, on) MatrixWords(address_of(index, 4)).words[on]
#define load_double(index, on) MatrixDoubles(address_of(index, 8)).doubles[on]
#define load_vector(index, on) Matrices(address_of(index, 16)).vectors[on]
#else
#define load_word(index, on) MatrixWords(matrices).words[(index) + (on)]
#define load_double(index, on) MatrixDoubles(matrices).doubles[(index) + (on)]
#define load_vector(index, on) matrices.vectors[(index) + (on)]
#endif

// The cell that lies a constant number of strips and steps further on.
Cell load_further_cell(Matrices matrices, uint strip, uint step, uint position, uint strips_on, uint steps_on) {
    uint start = strip_start(strip);
    uint words_on = strips_on * STRIP_WORDS;
    Cell cell;
#if CODE_BITS < 4
    cell.codes[0] = load_double(start / 2 + step * 32 + position, words_on / 2 + steps_on * 32);
#else
    [[unroll]] for (uint v = 0; v < CODE_VECTORS; v++)
        cell.codes[v] = load_vector(start / 4 + step * CODE_VECTORS * 32 + position,
                                    words_on / 4 + (steps_on * CODE_VECTORS + v) * 32);
#endif
#if HIGH_BITS == 1
    cell.high.x = load_word(start + HIGH_PLANE + step * 32 + position, words_on + steps_on * 32);
#elif HIGH_BITS == 2
    cell.high = load_double((start + HIGH_PLANE) / 2 + step * 32 + position, words_on / 2 + steps_on * 32);
#endif
#if FINE_BYTES
    cell.fine = load_word(start + FINE_PLANE + step * 4 * FINE_BYTES + position * FINE_BYTES / 8,
                          words_on + steps_on * 4 * FINE_BYTES);
#endif
#if COARSE_BYTES
    uint block = BLOCK_WEIGHTS == 32 ? (step + steps_on) * 2 + position % 4 / 2 : (step + steps_on) / 4;
#endif
#if COARSE_BYTES == 2
    cell.coarse.x = load_word(start + COARSE_PLANE + block * 8 + position / 4, words_on);
#elif COARSE_BYTES == 4
    cell.coarse = load_double((start + COARSE_PLANE) / 2 + block * 8 + position / 4, words_on / 2);
#endif
#if CODEBOOK_ENTRIES
    cell.codebook = matrices;
    cell.quarter = position % 4;
#endif
    return cell;
}

// `position` is the cell's number in its step, from 0 to 31.
Cell load_cell(Matrices matrices, uint strip, uint step, uint position) {
    return load_further_cell(matrices, strip, step, position, 0, 0);
}

// A power of two that brings the strip's weights into the range of f16.
float load_gain(Matrices matrices, uint strip) {
    return uintBitsToFloat(MatrixWords(matrices).words[strip_start(strip) + GAIN_WORD]);
}

uint code_word(Cell cell, uint word) { return cell.codes[word / 4][word % 4]; }

// A format defines `cell_scales` and `vec2 code_floats(cell, pair)`. Unless it says WIDE_CODES, it also has the codes
// as two f16, `uint code_halves(cell, pair)`.
#include "format.glsl"

// The codes of columns 4·quad … 4·quad + 3 in one of the cell's rows.
vec4 code_quad(Cell cell, uint row, uint quad) {
    return vec4(code_floats(cell, 4 * quad + row), code_floats(cell, 4 * quad + 2 + row));
}

// A format with an offset need not subtract CODE_ZERO from each code: the offset can make up for it, once. The codes
// are then read as the subnormal f16 numbers that their bits already are.
#if defined(HAS_OFFSET) && KEEPS_SUBNORMAL_HALVES
#define BARE_CODES
#endif

// The cell's two rows times 16 inputs. The scales are applied once, to the sums.
vec2 cell_dot(Cell cell, uint quarter, mat4 x) {
    vec2 sums = vec2(0);
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        [[unroll]] for (uint row = 0; row < 2; row++) {
#ifdef BARE_CODES
            vec4 codes = vec4(unpackHalf2x16(code_halves(cell, 4 * quad + row)),
                              unpackHalf2x16(code_halves(cell, 4 * quad + 2 + row)));
#else
            vec4 codes = code_quad(cell, row, quad);
#endif
            [[unroll]] for (uint i = 0; i < 4; i++) sums[row] += codes[i] * x[quad][i];
        }
    }
    Scales scales = cell_scales(cell, quarter);
#ifdef BARE_CODES
    scales = Scales(scales.scale / vec2(code_unit(0), code_unit(1)), scales.offset - scales.scale * float(CODE_ZERO));
#endif
#ifdef HAS_OFFSET
    return scales.scale * sums + scales.offset * dot(x[0] + x[1] + x[2] + x[3], vec4(1));
#else
    return scales.scale * sums;
#endif
}
