// Hyper-connections: the weights with their Sinkhorn iterations, and reading and writing the streams.
#include "device.cuh"

constexpr int STREAMS = 4;
constexpr int MIXING = 2 * STREAMS;

// A warp for each token. Lanes 0 to 15 hold the mixing matrix, and 16 to 23 the other weights.
KERNEL(stream_weights, Shape{32}, float* logits, const float* base, int columns, float read_scale,
       float write_scale, float mixing_scale, int iterations, float epsilon) {
    wait_for_inputs();
    logits += i64(blockIdx.x) * columns;
    int lane = lane_index(), column = lane < 16 ? MIXING + lane : lane - 16;
    bool present = lane < 16 + MIXING && column < columns;
    float scale = lane < 16 ? mixing_scale : column < STREAMS ? read_scale : write_scale;
    float logit = present ? scale * logits[column] + base[column] : 0;

    float mixing = expf(logit - warp_reduce<STREAMS>(logit, Largest()));
    mixing = mixing / warp_reduce<STREAMS>(mixing, Sum()) + epsilon;
    for (int iteration = 0; columns > STREAMS && iteration < max(iterations, 1); iteration++) {
        if (iteration > 0) mixing /= warp_reduce<STREAMS>(mixing, Sum()) + epsilon;
        float half = mixing + __shfl_xor_sync(~0u, mixing, STREAMS);
        mixing /= half + __shfl_xor_sync(~0u, half, 2 * STREAMS) + epsilon;
    }
    if (present)
        logits[column] = lane < 16          ? mixing
                         : column < STREAMS ? sigmoid(logit) + epsilon
                                            : 2 * sigmoid(logit);
}

KERNEL(read_streams, ELEMENTWISE, const float* streams, const float* weights, float* out, int width,
       int stride) {
    wait_for_inputs();
    streams += i64(blockIdx.x) * STREAMS * width, weights += i64(blockIdx.x) * stride;
    for_own_columns(width, [&](int column) {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < STREAMS; from++)
            sum = fmaf(weights[from], streams[from * width + column], sum);
        out[i64(blockIdx.x) * width + column] = sum;
    });
}

KERNEL(write_streams, ELEMENTWISE, const float* streams, const float* y, const float* weights, float* out,
       int width) {
    wait_for_inputs();
    streams += i64(blockIdx.x) * STREAMS * width, out += i64(blockIdx.x) * STREAMS * width;
    y += i64(blockIdx.x) * width, weights += i64(blockIdx.x) * (MIXING + STREAMS * STREAMS);
    for_own_columns(width, [&](int column) {
        float sums[STREAMS];
#pragma unroll
        for (int to = 0; to < STREAMS; to++) {
            sums[to] = weights[STREAMS + to] * y[column];
#pragma unroll
            for (int from = 0; from < STREAMS; from++)
                sums[to] =
                    fmaf(weights[MIXING + from * STREAMS + to], streams[from * width + column], sums[to]);
        }
#pragma unroll
        for (int to = 0; to < STREAMS; to++) out[to * width + column] = sums[to];
    });
}

// `gates` may be null.
KERNEL(average_streams, ELEMENTWISE, const float* streams, const float* gates, float* out, int width,
       int count) {
    wait_for_inputs();
    for_own_columns(width, [&](int column) {
        float sum = 0;
        for (int stream = 0; stream < count; stream++) {
            i64 at = (i64(blockIdx.x) * count + stream) * width + column;
            sum = fmaf(streams[at], gates ? sigmoid(gates[at]) : 1, sum);
        }
        out[i64(blockIdx.x) * width + column] = sum / count;
    });
}

KERNEL(inject, ELEMENTWISE, float* streams, const float* y, const float* logits, int width, int count) {
    wait_for_inputs();
    y += i64(blockIdx.x) * width;
    for (int stream = 0; stream < count; stream++) {
        i64 row = i64(blockIdx.x) * count + stream;
        float weight = 2 * sigmoid(logits[row] / count);
        for_own_columns(width, [&](int column) { streams[row * width + column] += weight * y[column]; });
    }
}
