// Unpacks a group of 16 weights of the integer, K and IQ types, as they are stored.
#pragma once
#include "device.cuh"

// Each type's name, number in GGUF, bytes in a block, and groups in a block.
// clang-format off
#define PACKED_TYPES(EACH) \
    EACH(Q4_0, 2, 18, 2) \
    EACH(Q5_0, 6, 22, 2) \
    EACH(IQ4_NL, 20, 18, 2) \
    EACH(IQ4_XS, 23, 136, 16) \
    EACH(Q2_K, 10, 84, 16) \
    EACH(Q3_K, 11, 110, 16) \
    EACH(Q4_K, 12, 144, 16) \
    EACH(Q5_K, 13, 176, 16) \
    EACH(Q6_K, 14, 210, 16) \
    EACH(IQ2_XXS, 16, 66, 16) \
    EACH(IQ2_XS, 17, 74, 16) \
    EACH(IQ2_S, 22, 82, 16) \
    EACH(IQ3_XXS, 18, 98, 16) \
    EACH(IQ3_S, 21, 110, 16) \
    EACH(IQ1_S, 19, 50, 16) \
    EACH(IQ1_M, 29, 56, 16)
// clang-format on

// A packed type's format is this plus its number.
constexpr int PACKED = 16;
#define NAME(name, number, bytes, groups) name = PACKED + number,
enum PackedFormat { PACKED_TYPES(NAME) };
#undef NAME

// A weight is `step * code + offset`, with a byte for each code.
struct Codes {
    u32 words[4];
    float step, offset;
};

constexpr u32 EACH_BYTE = 0x01010101;

// One block, whose address is even, and the table of its type.
struct Block {
    const u8 *bytes, *codebook;

    DEVICE u32 half(int at) const { return read<u16>(bytes + at); }
    DEVICE u32 word(int at) const { return half(at) | half(at + 2) << 16; }
    DEVICE float unit(int at) const { return widen<Half::F16>(half(at)); }
    // The `width` bits from `shift` on, of each of four bytes.
    DEVICE u32 fields(int at, int shift, int width) const {
        return word(at) >> shift & ((1 << width) - 1) * EACH_BYTE;
    }
    DEVICE u32 nibble(int at, int index) const { return bytes[at + index / 2] >> index % 2 * 4 & 15; }
    // Four coordinates of a point of eight, or a whole point of four.
    DEVICE u32 point(u32 index, int half) const { return read<u32>(codebook + 8 * index + 4 * half); }
    DEVICE u32 point(u32 index) const { return read<u32>(codebook + 4 * index); }
};

// The low four bits, each as the lowest of its own byte.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081 & EACH_BYTE; }
DEVICE u32 with_parity(u32 seven) { return (seven & 127) | (__popc(seven & 127) & 1) << 7; }

DEVICE u32 signed_codes(u32 sizes, u32 signs, u32 bias) {
    u32 negative = spread_bits(signs) * 255;
    return bias * EACH_BYTE + (sizes & ~negative) - (sizes & negative);
}

// IQ4's levels plus 127.
DEVICE u32 iq4_codes(u32 nibbles) {
    u32 picks = pick_bytes(nibbles | nibbles >> 4, 0, 0x4420);
    u32 low = pick_bytes(0x3E2C1700, 0x75695C4E, picks & 0x7777),
        high = pick_bytes(0xA5988C80, 0xF0D8C4B4, picks & 0x7777);
    return pick_bytes(low, high, 0x3210 | (picks & 0x8888) >> 1);
}

// A point of -1, 0 and 1, moved up or down by an eighth: in eighths, plus 9.
DEVICE u32 iq1_codes(u32 point, u32 down) {
    return ((point & 3 * EACH_BYTE) + EACH_BYTE & 3 * EACH_BYTE) << 3 | (down & 1 ? 0 : 2 * EACH_BYTE);
}

template <class Word> DEVICE Codes biased(float step, int bias, Word word) {
    return {{word(0), word(1), word(2), word(3)}, step, -bias * step};
}

// `group` counts within the block. A run is two groups, and an eight is half of one.
template <int FORMAT> DEVICE Codes unpack(Block block, int group) {
    int run = group / 2, second = group % 2, column = 16 * second;
    auto eight = [&](int word) { return 2 * group + word / 2; };
    if constexpr (FORMAT == Q4_0) {
        return biased(block.unit(0), 8, [&](int word) { return block.fields(2 + 4 * word, 4 * second, 4); });
    } else if constexpr (FORMAT == Q5_0) {
        return biased(block.unit(0), 16, [&](int word) {
            return block.fields(6 + 4 * word, 4 * second, 4) |
                   spread_bits(block.half(2 + 2 * second) >> 4 * word) << 4;
        });
    } else if constexpr (FORMAT == IQ4_NL) {
        return biased(block.unit(0), 127,
                      [&](int word) { return iq4_codes(block.fields(2 + 4 * word, 4 * second, 4)); });
    } else if constexpr (FORMAT == IQ4_XS) {
        int multiple = int(block.nibble(4, run) | (block.half(2) >> 2 * run & 3) << 4) - 32;
        return biased(block.unit(0) * multiple, 127, [&](int word) {
            return iq4_codes(block.fields(8 + 16 * run + 4 * word, 4 * second, 4));
        });
    } else if constexpr (FORMAT == Q2_K) {
        Codes codes = biased(block.unit(80) * (block.bytes[group] & 15), 0, [&](int word) {
            return block.fields(16 + run / 4 * 32 + column + 4 * word, run % 4 * 2, 2);
        });
        codes.offset = -block.unit(82) * (block.bytes[group] >> 4);
        return codes;
    } else if constexpr (FORMAT == Q3_K) {
        int low = block.bytes[96 + group % 8] >> group / 8 * 4 & 15,
            high = block.bytes[104 + group % 4] >> group / 4 * 2 & 3;
        return biased(block.unit(108) * ((low | high << 4) - 32), 4, [&](int word) {
            return block.fields(32 + run / 4 * 32 + column + 4 * word, run % 4 * 2, 2) |
                   block.fields(column + 4 * word, run, 1) << 2;
        });
    } else if constexpr (FORMAT == Q4_K || FORMAT == Q5_K) {
        auto scale = [&](int kind) {
            u32 own = block.bytes[4 + 4 * kind + run % 4], later = block.bytes[12 + run % 4] >> 4 * kind & 15;
            return block.unit(2 * kind) * (run < 4 ? own & 63 : later | own >> 6 << 4);
        };
        Codes codes = biased(scale(0), 0, [&](int word) {
            u32 low =
                block.fields((FORMAT == Q4_K ? 16 : 48) + run / 2 * 32 + column + 4 * word, run % 2 * 4, 4);
            return FORMAT == Q4_K ? low : low | block.fields(16 + column + 4 * word, run, 1) << 4;
        });
        codes.offset = -scale(1);
        return codes;
    } else if constexpr (FORMAT == Q6_K) {
        return biased(
            block.unit(208) * static_cast<signed char>(block.bytes[192 + group]), 32, [&](int word) {
                return block.fields(run / 4 * 64 + run % 2 * 32 + column + 4 * word, run / 2 % 2 * 4, 4) |
                       block.fields(128 + run / 4 * 32 + column + 4 * word, run % 4 * 2, 2) << 4;
            });
    } else if constexpr (FORMAT == IQ2_XXS || FORMAT == IQ3_XXS) {
        constexpr bool TWO = FORMAT == IQ2_XXS;
        u32 shared = block.word(TWO ? 6 + 8 * run : 66 + 4 * run), bias = TWO ? 43 : 62;
        return biased(block.unit(0) * (0.5f + (shared >> 28)) * (TWO ? 0.25f : 0.5f), bias, [&](int word) {
            u32 sizes = TWO ? block.point(block.bytes[2 + 8 * run + eight(word) % 4], word % 2)
                            : block.point(block.bytes[2 + 4 * group + word]);
            return signed_codes(sizes, with_parity(shared >> eight(word) % 4 * 7) >> word % 2 * 4, bias);
        });
    } else if constexpr (FORMAT == IQ2_XS) {
        return biased(block.unit(0) * (0.5f + block.nibble(66, group)) * 0.25f, 43, [&](int word) {
            u32 both = block.half(2 + 2 * eight(word));
            return signed_codes(block.point(both & 511, word % 2), with_parity(both >> 9) >> word % 2 * 4,
                                43);
        });
    } else if constexpr (FORMAT == IQ2_S) {
        return biased(block.unit(0) * (0.5f + block.nibble(74, group)) * 0.25f, 43, [&](int word) {
            u32 index = block.bytes[2 + eight(word)] | (block.bytes[66 + run] >> eight(word) % 4 * 2 & 3)
                                                           << 8;
            return signed_codes(block.point(index, word % 2), block.half(34 + 2 * group) >> 4 * word, 43);
        });
    } else if constexpr (FORMAT == IQ3_S) {
        return biased(block.unit(0) * (1 + 2 * block.nibble(106, run)), 15, [&](int word) {
            u32 index = block.bytes[2 + 4 * group + word] | (block.nibble(66, group) >> word & 1) << 8;
            return signed_codes(block.point(index), block.half(74 + 2 * group) >> 4 * word, 15);
        });
    } else if constexpr (FORMAT == IQ1_S) {
        u32 shared = block.half(34 + 2 * run);
        return biased(block.unit(0) * (0.5f + (shared >> 12 & 7)) * 0.25f, 9, [&](int word) {
            u32 index = block.bytes[2 + eight(word)] | (shared >> eight(word) % 4 * 3 & 7) << 8;
            return iq1_codes(block.point(index, word % 2), shared >> 15);
        });
    } else {
        u32 unit = block.half(48) >> 12 | block.half(50) >> 12 << 4 | block.half(52) >> 12 << 8 |
                   block.half(54) >> 12 << 12;
        u32 multiple = block.half(48 + group / 4 * 2) >> group % 4 * 3 & 7;
        return biased(widen<Half::F16>(unit) * (0.5f + multiple) * 0.25f, 9, [&](int word) {
            u32 high = block.nibble(32, eight(word));
            return iq1_codes(block.point(block.bytes[eight(word)] | (high & 7) << 8, word % 2), high >> 3);
        });
    }
}
