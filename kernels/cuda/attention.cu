// Attention over F32 caches, and the joining of shares for every kind.
#include "attention.cuh"

#define ATTEND(name, CHUNKS, OWN, RESIDENT, HALF)                                         \
    KERNEL(name, (Shape{THREADS, sizeof(Memory<CHUNKS, OWN>), KEYS, 16 * OWN, RESIDENT}), \
           IN_PLACE Attention attention, IN_PLACE Sequences sequences) {                  \
        attend<CHUNKS, OWN, false, HALF>(attention, sequences, nullptr);                  \
    }

ATTEND(attend_few_128, 2, 1, 2, false)
ATTEND(attend_many_128, 2, 4, 2, false)
ATTEND(attend_few_512, 8, 1, 1, false)
ATTEND(attend_many_512, 8, 2, 1, false)
ATTEND(attend_few_576, 9, 1, 1, false)
ATTEND(attend_half_many_128, 2, 4, 2, true)
ATTEND(attend_half_many_512, 8, 2, 1, true)

// A block for each head of each row. A share is a weighted sum of values, then its peak and its mass;
// there are at most THREADS of them.
KERNEL(merge_attention, (Shape{THREADS, THREADS * sizeof(float)}), IN_PLACE Attention attention, int count) {
    wait_for_inputs();
    int width = attention.head_dim, own = threadIdx.x;
    const float* shares = attention.shares + i64(blockIdx.x) * count * (width + 2);
    float own_peak = own < count ? shares[own * (width + 2) + width] : NO_PEAK;
    float own_mass = own < count ? shares[own * (width + 2) + width + 1] : 0;
    float peak = block_reduce(own_peak, Largest()), weight = expf(own_peak - peak);
    float gain =
        final_gain(attention, blockIdx.x % attention.heads, peak, block_reduce(weight * own_mass, Sum()));
    float (&weights)[THREADS] = shared<float[THREADS]>();
    weights[own] = weight * gain;
    __syncthreads();
    for (int channel = own; channel < width; channel += THREADS) {
        float sum = 0;
#pragma unroll 8
        for (int share = 0; share < count; share++)
            sum = fmaf(weights[share], shares[share * (width + 2) + channel], sum);
        attention.out[i64(blockIdx.x) * width + channel] = sum;
    }
}
