// Products of weights and 16-bit activations on the tensor cores.
#include "gemm.cuh"

// Lane `4 q + t` decodes group `t` of its rows; `pack_halves` orders the inputs to match.
template <class Stored, int TILE> struct HalfEngine {
    typedef Stored Type;
    static constexpr int TOKENS = TILE, TOKEN_BYTES = HALF_BLOCK_BYTES;
    static constexpr float UNIT = Type::PAIR_UNIT;

    static DEVICE void decode(const u8* rows, const Weights& weights, Place place, int band, u32 (&a)[16]) {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            u32 pairs[8];
            const u8* row = rows + (16 * band + 8 * lower + lane_index() / 4) * StagedRows<Type>::PITCH;
            if constexpr (Type::IS_PACKED) Type::pairs(Type::load(row, place, weights), pairs);
            else Type::pairs(Type::load(row, place), pairs);
#pragma unroll
            for (int pair = 0; pair < 8; pair++) a[2 * pair + lower] = pairs[pair];
        }
    }

    static DEVICE void step(float (&sums)[BANDS][TOKENS / 2], const u8* rows, const u8* tokens,
                            const Weights& weights, int block) {
        Place place = StagedRows<Type>::place(weights.format, block, lane_index() % 4);
        u32 a[BANDS][16];
#pragma unroll
        for (int band = 0; band < BANDS; band++) decode(rows, weights, place, band, a[band]);
#ifdef HOPPER
#pragma unroll
        for (u32& word : a[0]) pin(word);
        begin_warpgroup_products();
#pragma unroll
        for (int part = 0; part < 4; part++)
            warpgroup_mma<Type::OPERAND, TOKENS>(sums[0], a[0] + 4 * part, tokens + 32 * part);
        commit_warpgroup_products();
        wait_for_warpgroup_products<1>();
#else
#pragma unroll
        for (int part = 0; part < 4; part++) {
            // Keeps ptxas from loading all parts at once, for which it lacks the registers.
            __syncwarp();
            int lane = lane_index();
            const u8* first = tokens + swizzled(lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2);
#pragma unroll
            for (int token = 0; token < TOKENS; token += 16) {
                u32 b[4];
                load_matrices(b, first + token * TOKEN_BYTES);
#pragma unroll
                for (int index = 0; index < 2 * BANDS; index++) {
                    int band = index % BANDS, eight = index / BANDS;
                    mma<Type::OPERAND>(sums[band] + token / 2 + 4 * eight, a[band] + 4 * part, b[2 * eight],
                                       b[2 * eight + 1]);
                }
            }
        }
#endif
    }
};

#define HALF_GEMMS(name, Type)                     \
    GEMM(gemm_wide_##name, HalfEngine<Type, WIDE>) \
    GEMM(gemm_narrow_##name, HalfEngine<Type, NARROW>)

HALF_GEMMS(f16, Halves<Half::F16>)
HALF_GEMMS(bf16, Halves<Half::BF16>)
HALF_GEMMS(q8_0, Q8)
HALF_GEMMS(fp8, Fp8)
HALF_GEMMS(mxfp4, Mxfp4)
HALF_GEMMS(nvfp4_blocks, Nvfp4<false>)
HALF_GEMMS(nvfp4_tiles, Nvfp4<true>)
// Without warpgroups, unpacking needs the registers that half a tile leaves free.
GEMM(gemm_wide_packed, HalfEngine<AnyPacked, BANDS == 1 ? WIDE : WIDE / 2>)
GEMM(gemm_narrow_packed, HalfEngine<AnyPacked, NARROW>)

// Calibration's sums over tokens, which add to `out`.
typedef Pipeline<HalfEngine<Halves<Half::BF16>, WIDE>> SumsPipeline;
KERNEL(add_sums, SumsPipeline::SHAPE, IN_PLACE Product product, const u8* packed, const float* scales,
       int summing) {
    bool is_below = (blockIdx.y + 1) * BLOCK_WARPS * WARP_ROWS <= blockIdx.x * WIDE;
    if (summing == ADD_UPPER && is_below) return wait_for_inputs();
    SumsPipeline::run(product, packed, scales, true);
}
