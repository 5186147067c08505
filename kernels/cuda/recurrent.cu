// Mamba-2's convolution and selective scan.
#include "sequences.cuh"

// `x` points at the first channel.
KERNEL(convolve, ELEMENTWISE, const float* x, const float* taps, const float* bias, float* out, int stride,
       int channels, int tap_count, IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    if (blockIdx.x >= run.rows) return;
    int oldest = run.first_position + blockIdx.x + 1 - tap_count;
    for_own_columns(channels, [&](int channel) {
        float sum = bias[channel];
        for (int tap = max(-oldest, 0); tap < tap_count; tap++)
            sum = fmaf(taps[tap * channels + channel],
                       run.find(oldest + tap, x, stride, 0, channels)[channel], sum);
        out[i64(run.first_row + blockIdx.x) * channels + channel] = silu(sum);
    });
}

struct Scan {
    const float *projected, *convolved, *step_bias, *decay, *skip;
    float* out;
    int projected_columns, heads, head_dim, groups, state_size;
    float least_step, greatest_step;
};

// A block keeps 32 channels of one head's state in registers. Eight lanes share each channel.
constexpr int CHANNELS = 32;
constexpr int PARTS = THREADS / CHANNELS;
// Tokens staged at a time.
constexpr int SPAN = 16;

template <int STATE> struct Staged {
    float in[SPAN][STATE], out[SPAN][STATE];
    float values[SPAN][CHANNELS], sums[SPAN][CHANNELS];
    float steps[SPAN], decays[SPAN];
};

template <int STATE> DEVICE void scan_sequence(const Scan& scan, const Sequences& sequences) {
    constexpr int OWN = STATE / PARTS;
    wait_for_inputs();
    Staged<STATE>& staged = shared<Staged<STATE>>();
    const Sequence& run = sequences.all[blockIdx.z];
    int head = blockIdx.x, first_channel = blockIdx.y * CHANNELS, size = scan.state_size;
    int inner = scan.heads * scan.head_dim, columns = inner + 2 * scan.groups * size;
    int in_column = inner + head / (scan.heads / scan.groups) * size,
        out_column = in_column + scan.groups * size;

    int part = threadIdx.x % PARTS, own_channel = threadIdx.x / PARTS;
    float* stored = run.state + i64(head) * size * scan.head_dim + first_channel + own_channel;
    auto place_of = [&](int index) { return index / 4 * 4 * PARTS + 4 * part + index % 4; };
    auto exists = [&](int index) {
        return place_of(index) < size && first_channel + own_channel < scan.head_dim;
    };
    float state[OWN];
#pragma unroll
    for (int index = 0; index < OWN; index++)
        state[index] = exists(index) ? stored[place_of(index) * scan.head_dim] : 0;

    for (int first = 0; first < run.rows; first += SPAN) {
        int tokens = min(SPAN, run.rows - first);
        i64 first_row = run.first_row + first;
        const float* convolved = scan.convolved + first_row * columns;
        const float* projected = scan.projected + first_row * scan.projected_columns;
#pragma unroll 4
        for (int index = threadIdx.x; index < tokens * STATE; index += THREADS) {
            int token = index / STATE, place = index % STATE;
            staged.in[token][place] = place < size ? convolved[token * columns + in_column + place] : 0;
            staged.out[token][place] = place < size ? convolved[token * columns + out_column + place] : 0;
        }
        int lane = lane_index(), column = head * scan.head_dim + first_channel + lane;
        bool inside = first_channel + lane < scan.head_dim;
        for (int token = warp_index(); token < tokens; token += WARPS)
            staged.values[token][lane] = inside ? convolved[token * columns + column] : 0;
        if (threadIdx.x < tokens) {
            float raw = projected[(threadIdx.x + 1) * scan.projected_columns - scan.heads + head];
            float step = softplus(raw + scan.step_bias[head]);
            step = step < scan.least_step      ? scan.least_step
                   : step > scan.greatest_step ? scan.greatest_step
                                               : step;
            staged.steps[threadIdx.x] = step;
            staged.decays[threadIdx.x] = expf(step * scan.decay[head]);
        }
        __syncthreads();

#pragma unroll 2
        for (int token = 0; token < tokens; token++) {
            float input = staged.steps[token] * staged.values[token][own_channel],
                  decay = staged.decays[token], sum = 0;
#pragma unroll
            for (int index = 0; index < OWN; index += 4) {
                float4 in = read<float4>(&staged.in[token][place_of(index)]);
                float4 out = read<float4>(&staged.out[token][place_of(index)]);
                sum = fmaf(state[index] = fmaf(decay, state[index], in.x * input), out.x, sum);
                sum = fmaf(state[index + 1] = fmaf(decay, state[index + 1], in.y * input), out.y, sum);
                sum = fmaf(state[index + 2] = fmaf(decay, state[index + 2], in.z * input), out.z, sum);
                sum = fmaf(state[index + 3] = fmaf(decay, state[index + 3], in.w * input), out.w, sum);
            }
            sum = warp_reduce<PARTS>(sum, Sum());
            if (part == 0) staged.sums[token][own_channel] = sum;
        }
        __syncthreads();

        // Each thread reads only the values that it stages itself, so the next span needs no barrier.
        for (int token = warp_index(); inside && token < tokens; token += WARPS) {
            float y = staged.sums[token][lane] + scan.skip[head] * staged.values[token][lane];
            scan.out[(first_row + token) * inner + column] =
                y * silu(projected[token * scan.projected_columns + column]);
        }
    }
#pragma unroll
    for (int index = 0; index < OWN; index++)
        if (exists(index)) stored[place_of(index) * scan.head_dim] = state[index];
}

KERNEL(scan_128, (Shape{THREADS, sizeof(Staged<128>), CHANNELS}), IN_PLACE Scan scan,
       IN_PLACE Sequences sequences) {
    scan_sequence<128>(scan, sequences);
}
KERNEL(scan_256, (Shape{THREADS, sizeof(Staged<256>), CHANNELS}), IN_PLACE Scan scan,
       IN_PLACE Sequences sequences) {
    scan_sequence<256>(scan, sequences);
}
