// Matrix times vector, at the speed of memory.
//
// A multiprocessor gets one block, whose warps split its rows and its columns. A warp keeps a slab of the
// input in registers, a group to a lane, and streams that slab of its rows through shared memory as stored.
// On Hopper two blocks fit a multiprocessor, so the next kernel's can fetch weights while this one ends.
#include "product.cuh"

constexpr int BLOCK_WARPS = 16;
constexpr int MAX_WARP_ROWS = 64;
constexpr int MIN_STAGES = 3;
#ifdef HOPPER
constexpr int RING_BYTES = 6912, RESIDENT = 2;
#else
constexpr int RING_BYTES = 6144 - 4 * MAX_WARP_ROWS, RESIDENT = 1;
#endif

// A group's inputs, as they are.
template <class Type> struct FloatInputs {
    float x[GROUP];

    DEVICE explicit FloatInputs(const float (&values)[GROUP]) {
#pragma unroll
        for (int index = 0; index < GROUP; index++) x[index] = values[index];
    }
    DEVICE float product(const typename Type::Bits& bits) const {
        float weights[GROUP], sum = 0;
        Type::floats(bits, weights);
#pragma unroll
        for (int index = 0; index < GROUP; index++) sum = fmaf(weights[index], x[index], sum);
        return sum;
    }
};

// Turning 4-bit codes into floats takes longer than reading them. So a group's inputs become 24-bit
// integers, which is F32's precision for the largest, and meet the codes one byte plane at a time.
template <class Type> struct IntegerInputs {
    // Doubled, the codes' values are integers from -12 to 12; `BIAS` makes them unsigned.
    static constexpr u32 BIAS = 12;
    static constexpr float LARGEST = 8388000;
    u32 planes[3][4], correction = 0;
    // The shuffle hides the constant, which the compiler would load again before each use.
    u32 low_values = __shfl_xor_sync(~0u, 0x03020100, 1);
    float unit;

    DEVICE explicit IntegerInputs(const float (&values)[GROUP]) {
        u32 largest = magnitude_bits(1e-30f);
#pragma unroll
        for (float value : values) largest = max(largest, magnitude_bits(value));
        float gain = LARGEST / __uint_as_float(largest);
        unit = __uint_as_float(largest) * (0.5f / LARGEST);
#pragma unroll
        for (int word = 0; word < 4; word++) {
            u32 whole[4];
#pragma unroll
            for (int nibble = 0; nibble < 4; nibble++) {
                whole[nibble] = __float2int_rn(values[2 * word + nibble / 2 + nibble % 2 * 8] * gain);
                correction -= BIAS * whole[nibble];
            }
            split_planes(whole, planes[0][word], planes[1][word], planes[2][word]);
        }
    }
    DEVICE float product(const Nibbles& bits) const {
        // A code's sign bit makes the lookup give zero, so one lookup finds the positive, one the negative.
        auto positive = [&](u32 codes) { return pick_bytes(low_values, 0x0C080604, codes); };
        u32 biased[4], dot = 0;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            u32 codes = bits.words[word / 2], shift = word % 2 * 16;
            biased[word] =
                positive(codes >> shift) - positive((codes ^ 0x88888888) >> shift) + BIAS * 0x01010101;
            dot = dot_bytes<true>(biased[word], planes[2][word], dot);
        }
#pragma unroll
        for (int plane = 1; plane >= 0; plane--) {
            dot = dot * 256 + (plane == 0 ? correction : 0);
#pragma unroll
            for (int word = 0; word < 4; word++)
                dot = dot_bytes<false>(biased[word], planes[plane][word], dot);
        }
        return float(int(dot)) * unit * Type::scale(bits);
    }
};

// Sums each of ROWS values over the warp, halving their number at each exchange. Lane `l` gets the sum
// of the value `l / (32 / ROWS)`.
template <int ROWS, int DISTANCE = 16> DEVICE float sum_rows(float* sums) {
    if constexpr (ROWS == 1) {
        return warp_reduce<2 * DISTANCE>(sums[0], Sum());
    } else {
        bool upper = lane_index() & DISTANCE;
#pragma unroll
        for (int row = 0; row < ROWS / 2; row++) {
            float low = sums[row], high = sums[row + ROWS / 2];
            sums[row] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, DISTANCE);
        }
        return sum_rows<ROWS / 2, DISTANCE / 2>(sums);
    }
}

// A warp's shared memory. A stage is one slab of ROWS rows.
template <class Type> struct Ring {
    static constexpr int FITTING = RING_BYTES / MIN_STAGES / Type::SLAB_BYTES;
    static constexpr int ROWS = FITTING >= 8 ? 8 : FITTING >= 4 ? 4 : FITTING >= 2 ? 2 : 1;
    static constexpr int STAGES = RING_BYTES / ROWS / Type::SLAB_BYTES;
    u8 stages[STAGES][ROWS * Type::SLAB_BYTES];
    float sums[MAX_WARP_ROWS];
};

// The host may launch fewer warps, with their share of the shared memory. Each run of `across` warps
// splits the columns of one *band* of rows.
template <class Type, class Inputs> DEVICE void matvec(const Product& product, int across, int bands) {
    constexpr int ROWS = Ring<Type>::ROWS, STAGES = Ring<Type>::STAGES, ROW_CHUNKS = Type::SLAB_BYTES / 16;
    const Weights& weights = product.weights;
    Ring<Type>& ring = (&shared<Ring<Type>>())[warp_index()];
    int lane = lane_index(), slot = blockIdx.x % product.slots, first_slab = warp_index() % across;
    int band = blockIdx.x / product.slots * (blockDim.x / 32 / across) + warp_index() / across;
    int longer = weights.rows % bands, rows = weights.rows / bands + (band < longer);
    int first_row = band * (weights.rows / bands) + min(band, longer);
    int slabs = (weights.columns + SLAB - 1) / SLAB, pitch = weights.pitch;
    int unfetched = (slabs - first_slab + across - 1) / across * ((rows + ROWS - 1) / ROWS);

    if (product.experts) wait_for_last_kernel();
    int matrix = product.matrix_of_slot(slot), next_row = 0, next_offset = first_slab * Type::SLAB_BYTES;
    const u8* band_start = weights.row(matrix, first_row);
    auto fetch = [&](int stage) {
        if (unfetched > 0) {
#pragma unroll
            for (int first = 0; first < ROWS * ROW_CHUNKS; first += 32) {
                u32 chunk = first + lane;
                int row = next_row + chunk / ROW_CHUNKS, offset = next_offset + chunk % ROW_CHUNKS * 16;
                if (first + 32 <= ROWS * ROW_CHUNKS || chunk < ROWS * ROW_CHUNKS)
                    copy_async(ring.stages[stage] + 16 * chunk, band_start + u32(row * pitch + offset),
                               row < rows && offset < pitch);
            }
            if ((next_row += ROWS) >= rows) next_row = 0, next_offset += across * Type::SLAB_BYTES;
        }
        commit_copies();
        unfetched--;
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) fetch(stage);
    for (int row = lane; row < MAX_WARP_ROWS; row += 32) ring.sums[row] = 0;
    float scale = weights.scales[matrix];
    const float* x = product.input(slot);
    Place place = Type::place(weights.format, lane);
    if (!product.experts) wait_for_last_kernel();

#pragma unroll 1
    for (int slab = first_slab, stage = 0; slab < slabs; slab += across) {
        float values[GROUP];
        read_group(x, Type::INTERLEAVED, 32 * slab + lane, weights.columns, values);
        Inputs inputs(values);
#pragma unroll 1
        for (int first = 0; first < rows; first += ROWS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
            // Any earlier, and the next kernel's fetches would only compete with these.
            if (unfetched <= 1) let_next_kernel_start();
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            float sums[ROWS];
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                sums[row] = inputs.product(Type::load(ring.stages[stage] + row * Type::SLAB_BYTES, place));
            __syncwarp();
            fetch(stage);
            float sum = sum_rows<ROWS>(sums);
            if (lane % (32 / ROWS) == 0) ring.sums[first + lane / (32 / ROWS)] += sum;
        }
    }

    __syncthreads();
    for (int row = 32 * first_slab + lane; row < rows; row += 32 * across) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < BLOCK_WARPS; warp++)
            if (warp < across) sum += (&ring)[warp - first_slab].sums[row];
        product.out[i64(slot) * weights.rows + first_row + row] = sum * scale;
    }
}

#define MATVEC(name, Type, Inputs)                                                                  \
    KERNEL(matvec_##name,                                                                           \
           (Shape{32 * BLOCK_WARPS, BLOCK_WARPS * sizeof(Ring<Type>), MAX_WARP_ROWS, 1, RESIDENT}), \
           IN_PLACE Product product, int across, int bands) {                                       \
        matvec<Type, Inputs<Type>>(product, across, bands);                                         \
    }

MATVEC(f32, Singles, FloatInputs)
MATVEC(f16, Halves<Half::F16>, FloatInputs)
MATVEC(bf16, Halves<Half::BF16>, FloatInputs)
MATVEC(q8_0, Q8, FloatInputs)
MATVEC(fp8, Fp8, FloatInputs)
MATVEC(mxfp4, Mxfp4, IntegerInputs)
MATVEC(nvfp4_blocks, Nvfp4<false>, IntegerInputs)
MATVEC(nvfp4_tiles, Nvfp4<true>, IntegerInputs)
