// Kernels over rows of logits: their KL divergence, summed in F64, and drawing a token from each.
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

// Nucleus sampling with no sorting: a draw from all tokens counts if those likelier than it stay under
// `top_p`. A row has `draws` chances, and gives -1 unless its logits are finite.
KERNEL(draw_token, (Shape{THREADS, sizeof(float[THREADS])}), const float* logits, const float* chances,
       int* tokens, int vocabulary, int draws, float top_p) {
    wait_for_inputs();
    logits += i64(blockIdx.x) * vocabulary, chances += blockIdx.x * draws;
    int top = top_token(logits, vocabulary);
    float peak = logits[top];
    auto weight = [&](int token) { return expf(logits[token] - peak); };
    // Each thread has a run of tokens.
    int run = (vocabulary + THREADS - 1) / THREADS;
    int first = min(int(threadIdx.x) * run, vocabulary), end = min(first + run, vocabulary);
    float own = 0;
    for (int token = first; token < end; token++) own += weight(token) + logits[token] * 0.0f;
    float (&runs)[THREADS] = shared<float[THREADS]>();
    runs[threadIdx.x] = own;
    __syncthreads();
    float before = 0, total = 0;
    for (int thread = 0; thread < THREADS; thread++) {
        if (thread == threadIdx.x) before = total;
        total += runs[thread];
    }
    __syncthreads();  // The reductions use the same memory.

    int drawn = total == total ? top : -1;
    for (int draw = 0; drawn >= 0 && draw < draws; draw++) {
        float left = chances[draw] * total - before;
        int token = left >= 0 && first < end ? first : 0;
        // The last run that starts at or before the chance holds it.
        bool holds = block_reduce(token, Largest()) == first;
        for (; holds && token + 1 < end && left >= weight(token); token++) left -= weight(token);
        token = block_reduce(holds ? token : 0, Largest());
        float logit = logits[token], likelier = 0;
#pragma unroll 4
        for (int other = threadIdx.x; other < vocabulary; other += THREADS)
            likelier += logits[other] > logit ? weight(other) : 0;
        if (block_reduce(likelier, Sum()) < top_p * total) {
            drawn = token;
            break;
        }
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = drawn;
}
