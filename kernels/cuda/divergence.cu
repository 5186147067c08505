// KL divergence between rows of logits, over the whole vocabulary and summed in F64.
#include "device.cuh"

struct Divergence {
    double kld, same_top_token, reference_loss, candidate_loss;
};

DEVICE int top_token(const float* logits, int vocabulary) {
    u64 best = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += THREADS)
        best = max(best, ranking(logits[token], token));
    return ranked_index(block_reduce(best, Largest()));
}

KERNEL(divergence, REDUCING, const float* reference, const float* candidate, const int* next, Divergence* out,
       int vocabulary) {
    wait_for_inputs();
    reference += i64(blockIdx.x) * vocabulary, candidate += i64(blockIdx.x) * vocabulary;
    int reference_top = top_token(reference, vocabulary), candidate_top = top_token(candidate, vocabulary);
    float reference_peak = reference[reference_top], candidate_peak = candidate[candidate_top];
    // Each side's mass, and the gap between them weighted by the reference's.
    double reference_mass = 0, candidate_mass = 0, gap = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) {
        float expected = reference[token] - reference_peak, found = candidate[token] - candidate_peak;
        float mass = expf(expected);
        reference_mass += mass, candidate_mass += expf(found), gap += mass * (expected - found);
    }
    reference_mass = block_reduce(reference_mass, Sum());
    candidate_mass = block_reduce(candidate_mass, Sum());
    gap = block_reduce(gap, Sum());
    if (threadIdx.x == 0)
        out[blockIdx.x] = {gap / reference_mass + log(candidate_mass / reference_mass),
                           double(reference_top == candidate_top),
                           log(reference_mass) - (reference[next[blockIdx.x]] - reference_peak),
                           log(candidate_mass) - (candidate[next[blockIdx.x]] - candidate_peak)};
}
