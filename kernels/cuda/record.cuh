// A packed cache's record: one head's key and value at one position. record.rs gives the layout.
#pragma once
#include "weights.cuh"

constexpr int INT8_GROUP = 32;

enum Codec { CODEC_F16, CODEC_INT8, CODEC_NVFP4 };

// The key or the value, with its offsets in bytes.
struct Entry {
    int codec, codes, scales;

    DEVICE void unpack(const u8* record, int group, float (&out)[GROUP]) const {
        if (codec == CODEC_NVFP4) {
            const u8* from = record + codes + group * GROUP / 2;
            float scale = e4m3(record[scales + 2 + group]) * widen<Half::BF16>(read<u16>(record + scales));
            Nibbles{{read<u32>(from), read<u32>(from + 4)}}.floats(scale, out);
        } else if (codec == CODEC_INT8) {
            float scale = widen<Half::BF16>(read<u16>(record + scales + group / 2 * 2));
#pragma unroll
            for (int at = 0; at < GROUP; at += 4) {
                u32 four = read<u32>(record + codes + group * GROUP + at);
#pragma unroll
                for (int byte = 0; byte < 4; byte++)
                    out[at + byte] = (int(four << (24 - 8 * byte)) >> 24) * scale;
            }
        } else {
#pragma unroll
            for (int at = 0; at < GROUP; at += 2) {
                u32 pair = read<u32>(record + codes + 2 * (group * GROUP + at));
                out[at] = widen<Half::F16>(pair), out[at + 1] = widen<Half::F16>(pair >> 16);
            }
        }
    }
};

struct alignas(8) PackedKvLayout {
    Entry key, value;
    int width, words, spread;
    float spread_gain;
};
