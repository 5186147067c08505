// The stored weight types. Kernels read each a *group* of 16 weights at a time, and never repack.
//
// On the device a row is padded with zeros to whole groups and to a multiple of 16 bytes. A type has:
//   SLAB_BYTES     the size of 512 weights
//   CHUNKS         how many aligned 16-byte chunks cover any block of 64, with its scales
//   place, load    where a group lies in a row, and its bits
//   floats         its values
//   pairs          its values as OPERAND pairs, divided by PAIR_UNIT
#pragma once
#include "packed.cuh"

constexpr int GROUP = 16;
constexpr int BLOCK = 64;
constexpr int SLAB = 512;

// The same numbers as `Format` in the host code.
enum Format { F32, F16, BF16, Q8_0, FP8, MXFP4, NVFP4_BLOCKS, NVFP4_TILES_S, NVFP4_TILES_N };

// Matrices of one shape and type.
struct Weights {
    const u8* data;
    // One for each matrix.
    const float* scales;
    // The points of an IQ1, IQ2 or IQ3 type.
    const u8* codebook;
    int format, matrices, rows, columns;
    i64 pitch;

    DEVICE const u8* row(int matrix, int index) const { return data + (i64(matrix) * rows + index) * pitch; }
};

// Offsets in bytes.
struct Place {
    u32 scale, codes;
};

// Where a group's two runs of eight weights start. MXFP4 interleaves the two groups of its blocks.
DEVICE int run_column(bool interleaved, u32 group, int run) {
    return interleaved ? group / 2 * 32 + group % 2 * 8 + 16 * run : GROUP * group + 8 * run;
}

// Words at any address, read as the aligned words that hold them.
template <int WORDS> DEVICE void read_unaligned(const u8* row, u32 offset, u32 (&words)[WORDS]) {
    const u32* aligned = reinterpret_cast<const u32*>(row + (offset & ~3));
    u32 shift = offset % 4 * 8, low = aligned[0];
#pragma unroll
    for (int index = 0; index < WORDS; index++) {
        u32 high = aligned[index + 1 < WORDS || shift ? index + 1 : index];
        words[index] = __funnelshift_r(low, high, shift);
        low = high;
    }
}

// For a type whose values need rounding to be operands.
template <class Type> DEVICE void rounded_pairs(const typename Type::Bits& bits, u32 (&out)[8]) {
    float values[GROUP];
    Type::floats(bits, values);
#pragma unroll
    for (int index = 0; index < 8; index++)
        out[index] = round_pair<Type::OPERAND>(values[2 * index], values[2 * index + 1]);
}

struct Defaults {
    static constexpr bool INTERLEAVED = false, FOUR_BITS = false, IS_PACKED = false;
    // Whether a block's scales need a chunk of their own.
    static constexpr bool SCALES_APART = false;
    static constexpr float PAIR_UNIT = 1;
};

template <int WORDS> struct Plain : Defaults {
    static constexpr int SLAB_BYTES = 128 * WORDS, CHUNKS = WORDS;
    struct Bits {
        u32 words[WORDS];
    };
    static DEVICE Place place(int, u32 group) { return {4 * WORDS * group, 4 * WORDS * group}; }
    static DEVICE Bits load(const u8* row, Place at) {
        Bits bits;
#pragma unroll
        for (int index = 0; index < WORDS; index += 4) {
            uint4 four = read<uint4>(row + at.codes + 4 * index);
            u32* to = bits.words + index;
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
        return bits;
    }
};

struct Singles : Plain<16> {
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) {
#pragma unroll
        for (int index = 0; index < GROUP; index++) out[index] = __uint_as_float(bits.words[index]);
    }
};

template <Half TYPE> struct Halves : Plain<8> {
    static constexpr Half OPERAND = TYPE;
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) {
#pragma unroll
        for (int index = 0; index < GROUP; index++)
            out[index] = widen<TYPE>(bits.words[index / 2] >> index % 2 * 16);
    }
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) {
#pragma unroll
        for (int index = 0; index < 8; index++) out[index] = bits.words[index];
    }
};

struct ScaledBytes {
    u32 words[4], scale;
};

struct Q8 : Defaults {
    static constexpr int SLAB_BYTES = 544, CHUNKS = 5;
    static constexpr Half OPERAND = Half::F16;
    typedef ScaledBytes Bits;
    static DEVICE Place place(int, u32 group) {
        return {group / 2 * 34, group / 2 * 34 + 2 + group % 2 * 16};
    }
    // The codes come back unsigned, 128 too high, so that they can be dropped into a float's mantissa.
    static DEVICE Bits load(const u8* row, Place at) {
        Bits bits;
        read_unaligned(row, at.codes, bits.words);
#pragma unroll
        for (u32& word : bits.words) word ^= 0x80808080;
        bits.scale = read<u16>(row + at.scale);
        return bits;
    }
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) {
        float scale = widen<Half::F16>(bits.scale);
#pragma unroll
        for (int index = 0; index < GROUP; index++) {
            u32 raised = pick_bytes(bits.words[index / 4], 0x47000000, 0x7404 + index % 4 * 16);
            // Exact, because the scale has only 11 bits.
            out[index] = fmaf(__uint_as_float(raised), scale, -(32768.0f + 128.0f) * scale);
        }
    }
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) {
        constexpr u32 ONES = 0x3C003C00, MINUS_1152 = 0xE480E480;
#pragma unroll
        for (int index = 0; index < 8; index++) {
            u32 raised = pick_bytes(bits.words[index / 2], 0x64, index % 2 ? 0x4342 : 0x4140);
            out[index] =
                fma_pairs<OPERAND>(fma_pairs<OPERAND>(raised, ONES, MINUS_1152), bits.scale * 0x10001);
        }
    }
};

struct Fp8 : Defaults {
    static constexpr int SLAB_BYTES = 528, CHUNKS = 6;
    static constexpr bool SCALES_APART = true;
    static constexpr Half OPERAND = Half::BF16;
    typedef ScaledBytes Bits;
    static DEVICE Place place(int, u32 group) {
        return {group / 8 * 132, group / 8 * 132 + 4 + group % 8 * 16};
    }
    static DEVICE Bits load(const u8* row, Place at) {
        Bits bits;
#pragma unroll
        for (int index = 0; index < 4; index++) bits.words[index] = read<u32>(row + at.codes + 4 * index);
        bits.scale = read<u32>(row + at.scale);
        return bits;
    }
    // Two codes as BF16. Like `e4m3`, it places the bits and then corrects the exponent.
    static DEVICE u32 unscaled_pair(const Bits& bits, int index) {
        constexpr u32 TWO_TO_120 = 0x7B807B80;
        u32 extended = pick_bytes(bits.words[index / 2], 0, index % 2 ? 0xB3A2 : 0x9180);
        return fma_pairs<OPERAND>(extended << 4 & 0x87F087F0, TWO_TO_120);
    }
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            u32 pair = unscaled_pair(bits, index);
            out[2 * index] = __uint_as_float(pair << 16) * __uint_as_float(bits.scale);
            out[2 * index + 1] = __uint_as_float(pair & 0xFFFF0000) * __uint_as_float(bits.scale);
        }
    }
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) { rounded_pairs<Fp8>(bits, out); }
};

// Byte `j` holds the group's weights `j`, low, and `j + 8`.
struct Nibbles {
    u32 words[2], scale;

    // The weights `2 index` and `2 index + 1` as BF16. The product lays two copies of each code side by
    // side: one gives the sign, the other the lowest exponent bits and the mantissa.
    DEVICE u32 bf16_pair(int index) const {
        constexpr u32 TWO_TO_126 = 0x7E807E80;
        u32 bytes = pick_bytes(words[index % 4 / 2], 0, index % 2 ? 0x4342 : 0x4140);
        u32 copies = index < 4 ? (bytes & 0x000F000F) * 0x1040 : (bytes & 0x00F000F0) * 0x104;
        return fma_pairs<Half::BF16>(copies & 0x81C081C0, TWO_TO_126);
    }
    DEVICE void floats(float factor, float (&out)[GROUP]) const {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            u32 pair = bf16_pair(index);
            out[2 * index] = __uint_as_float(pair << 16) * factor;
            out[2 * index + 1] = __uint_as_float(pair & 0xFFFF0000) * factor;
        }
    }
};

struct Mxfp4 : Defaults {
    static constexpr int SLAB_BYTES = 272, CHUNKS = 3;
    static constexpr bool INTERLEAVED = true, FOUR_BITS = true;
    static constexpr Half OPERAND = Half::BF16;
    typedef Nibbles Bits;
    static DEVICE Place place(int, u32 group) { return {group / 2 * 17, group / 2 * 17 + 1 + group % 2 * 8}; }
    static DEVICE Bits load(const u8* row, Place at) {
        Bits bits;
        read_unaligned(row, at.codes, bits.words);
        bits.scale = row[at.scale];
        return bits;
    }
    static DEVICE float scale(const Bits& bits) { return __uint_as_float(max(bits.scale << 23, 1u << 22)); }
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) { bits.floats(scale(bits), out); }
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) {
        u32 scales = max(bits.scale << 7, 1u << 6) * 0x10001;
#pragma unroll
        for (int index = 0; index < 8; index++)
            out[index] = fma_pairs<OPERAND>(bits.bf16_pair(index), scales);
    }
};

template <bool TILES> struct Nvfp4 : Defaults {
    static constexpr int SLAB_BYTES = TILES ? 320 : 288, CHUNKS = 3;
    static constexpr bool FOUR_BITS = true, SCALES_APART = TILES;
    static constexpr Half OPERAND = Half::F16;
    static constexpr float PAIR_UNIT = 128;
    typedef Nibbles Bits;
    static DEVICE Place place(int format, u32 group) {
        if (!TILES) return {group / 4 * 36 + group % 4, group / 4 * 36 + 4 + group % 4 * 8};
        u32 tile = group / 16 * 160, within = group % 16;
        if (format == NVFP4_TILES_S) return {tile + within, tile + 16 + 8 * within};
        return {tile + 128 + within, tile + 8 * within};
    }
    static DEVICE Bits load(const u8* row, Place at) {
        if (!TILES) return {{read<u32>(row + at.codes), read<u32>(row + at.codes + 4)}, row[at.scale]};
        uint2 both = read<uint2>(row + at.codes);
        return {{both.x, both.y}, row[at.scale]};
    }
    static DEVICE float scale(const Bits& bits) { return __uint_as_float(bits.scale << 20) * 0x1p120f; }
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) { bits.floats(scale(bits), out); }
    // Placed in an F16's top byte, a code is 2^-14 of its value; placed likewise, a scale is 2^-8 of its own.
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) {
        constexpr u32 TWO_TO_15 = 0x78007800;
        u32 scales = fma_pairs<OPERAND>(bits.scale * 0x00800080, TWO_TO_15);
#pragma unroll
        for (int index = 0; index < 4; index++) {
            u32 word = bits.words[index % 2];
            u32 tops = index < 2 ? (word << 1 & 0x0E0E0E0E) | (word << 4 & 0x80808080)
                                 : (word >> 3 & 0x0E0E0E0E) | (word & 0x80808080);
            out[2 * index] = fma_pairs<OPERAND>(pick_bytes(tops, 0, 0x1404), scales);
            out[2 * index + 1] = fma_pairs<OPERAND>(pick_bytes(tops, 0, 0x3424), scales);
        }
    }
};

// All the types of packed.cuh. A group's place is its block's, with its number added to `codes`.
struct AnyPacked : Defaults {
    static constexpr int CHUNKS = 14;
    static constexpr bool IS_PACKED = true;
    static constexpr Half OPERAND = Half::F16;
    typedef Codes Bits;
    static DEVICE Place place(int format, u32 group) {
        u32 bytes = 0, shift = 0;
#define SIZE(name, number, own_bytes, groups) \
    if (format == name) bytes = own_bytes, shift = groups == 2 ? 1 : 4;
        PACKED_TYPES(SIZE)
#undef SIZE
        u32 block = group >> shift;
        return {block * bytes, block * bytes + group - (block << shift)};
    }
    static DEVICE Bits load(const u8* row, Place at, const Weights& weights) {
        Block block = {row + at.scale, weights.codebook};
        switch (weights.format) {
#define UNPACK(name, number, bytes, groups) \
    case name: return unpack<name>(block, (at.codes - at.scale) % groups);
            PACKED_TYPES(UNPACK)
#undef UNPACK
        default: return {};
        }
    }
    static DEVICE void floats(const Bits& bits, float (&out)[GROUP]) {
#pragma unroll
        for (int index = 0; index < GROUP; index++) {
            float code =
                __uint_as_float(pick_bytes(bits.words[index / 4], 0x4B000000, 0x7440 + index % 4)) - 0x1p23f;
            out[index] = fmaf(code, bits.step, bits.offset);
        }
    }
    static DEVICE void pairs(const Bits& bits, u32 (&out)[8]) { rounded_pairs<AnyPacked>(bits, out); }
};

// Decodes a group of any type, without the tensor scale. A group past the row's end is zero.
DEVICE void decode_group(const Weights& weights, const u8* row, int group, float (&out)[GROUP]) {
    auto decode = [&](auto type) { type.floats(type.load(row, type.place(weights.format, group)), out); };
    switch (GROUP * group < weights.columns ? weights.format : -1) {
    case F32: return decode(Singles());
    case F16: return decode(Halves<Half::F16>());
    case BF16: return decode(Halves<Half::BF16>());
    case Q8_0: return decode(Q8());
    case FP8: return decode(Fp8());
    case MXFP4: return decode(Mxfp4());
    case NVFP4_BLOCKS: return decode(Nvfp4<false>());
    case NVFP4_TILES_S:
    case NVFP4_TILES_N: return decode(Nvfp4<true>());
    case -1:
#pragma unroll
        for (float& value : out) value = 0;
        return;
    default:
        return AnyPacked::floats(AnyPacked::load(row, AnyPacked::place(weights.format, group), weights), out);
    }
}
