// Products of NVFP4 weights and FP4 activations, through Blackwell's block-scaled instruction.
#include "gemm.cuh"

// Every operand is a stored word; `pack_fp4` orders its nibbles alike.
template <class Stored, int TILE> struct Fp4Engine {
    typedef Stored Type;
    static constexpr int TOKENS = TILE, TOKEN_BYTES = FP4_BLOCK_BYTES;
    static constexpr float UNIT = 1;

    static DEVICE void step(float (&sums)[BANDS][TOKENS / 2], const u8* rows, const u8* tokens,
                            const Weights& weights, int block) {
        constexpr int PITCH = StagedRows<Type>::PITCH;
        int q = lane_index() / 4, t = lane_index() % 4;
        Place place = StagedRows<Type>::place(weights.format, block, 0);
        u32 a[BANDS][4], scales[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            const u8* row = rows + (16 * band + q) * PITCH;
#pragma unroll
            for (int index = 0; index < 4; index++)
                a[band][index] =
                    read<u32>(row + index % 2 * 8 * PITCH + place.codes + index / 2 * 16 + 4 * t);
            scales[band] = read<u32>(row + t % 2 * 8 * PITCH + place.scale);
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token += 8) {
            const u32* b = reinterpret_cast<const u32*>(tokens + (token + q) * TOKEN_BYTES);
#pragma unroll
            for (int band = 0; band < BANDS; band++)
                mma_fp4(sums[band] + token / 2, a[band], b[1 + t], b[5 + t], scales[band], b[0]);
        }
    }
};

#define FP4_GEMMS(name, Type)                         \
    GEMM(gemm_fp4_wide_##name, Fp4Engine<Type, WIDE>) \
    GEMM(gemm_fp4_narrow_##name, Fp4Engine<Type, NARROW>)

FP4_GEMMS(nvfp4_blocks, Nvfp4<false>)
FP4_GEMMS(nvfp4_tiles, Nvfp4<true>)

// Counts, for each lane, the sums of one arbitrary tile on which the instruction and its twin disagree.
KERNEL(probe_fp4, Shape{32}, float* disagreements) {
    wait_for_inputs();
    u32 words[8], state = 2654435761u * (threadIdx.x + 1);
#pragma unroll
    for (u32& word : words) word = state = (state ^ state >> 15) * 2246822519u + 1;
    // Scales from 1 to 3.75 keep every sum exact.
    u32 a_scales = (words[6] & 0x0F0F0F0F) + 0x38383838, b_scales = (words[7] & 0x0F0F0F0F) + 0x38383838;
    float found[4] = {}, expected[4] = {}, count = 0;
    mma_fp4(found, words, words[4], words[5], a_scales, b_scales);
    mma_fp4_twin(expected, words, words[4], words[5], a_scales, b_scales);
#pragma unroll
    for (int index = 0; index < 4; index++) count += !(fabsf(found[index] - expected[index]) < 0.01f);
    disagreements[threadIdx.x] = count;
}
