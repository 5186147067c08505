// Operations that treat each row on its own. `blockIdx.x` is the row.
#include "product.cuh"
#include "sequences.cuh"

// Without `rows`, copies them in order.
KERNEL(copy_rows, ELEMENTWISE, const float* x, const int* rows, float* out, int columns) {
    wait_for_inputs();
    x += i64(rows ? rows[blockIdx.x] : blockIdx.x) * columns, out += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) { out[column] = x[column]; });
}

struct Pick {
    const float* row;
    float weight;
};

KERNEL(pick_rows, ELEMENTWISE, const Pick* picks, float* out, int columns) {
    wait_for_inputs();
    Pick pick = picks[blockIdx.x];
    out += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) { out[column] = pick.weight * pick.row[column]; });
}

KERNEL(copy_columns, ELEMENTWISE, const float* x, float* out, int columns, int x_stride, int out_stride) {
    wait_for_inputs();
    x += i64(blockIdx.x) * x_stride, out += i64(blockIdx.x) * out_stride;
    for_own_columns(columns, [&](int column) { out[column] = x[column]; });
}

KERNEL(embed, PLAIN, IN_PLACE Weights table, const int* tokens, float* out, int copies) {
    wait_for_inputs();
    const u8* row = table.row(0, min(u32(tokens[blockIdx.x]), u32(table.rows - 1)));
    out += (i64(blockIdx.x) * copies + blockIdx.y) * table.columns;
    float scale = table.scales[0];
    for (int group = threadIdx.x; GROUP * group < table.columns; group += THREADS) {
        float values[GROUP];
        decode_group(table, row, group, values);
#pragma unroll
        for (int at = 0; at < GROUP; at += 4)
            write_four(
                out, run_column(table.format == MXFP4, group, at / 8) + at % 8, table.columns,
                {values[at] * scale, values[at + 1] * scale, values[at + 2] * scale, values[at + 3] * scale});
    }
}

// A block for each run of `width` values, of which a row has `runs`.
KERNEL(normalise, REDUCING, const float* x, const float* weight, float* out, int width, int runs,
       float epsilon, int centred) {
    // Most rows fit in registers, and are then read once and with all loads in flight together.
    constexpr int HELD = 16;
    wait_for_inputs();
    x += i64(blockIdx.x) * width, out += i64(blockIdx.x) * width;
    if (weight) weight += blockIdx.x % runs * width;
    float held[HELD], factors[HELD], mean = 0, sum = 0;
#pragma unroll
    for (int index = 0; index < HELD; index++) {
        int column = index * THREADS + threadIdx.x;
        held[index] = column < width ? x[column] : 0;
        factors[index] = column < width && weight ? weight[column] : 1;
    }
    auto visit = [&](auto each) {
#pragma unroll
        for (int index = 0; index < HELD; index++)
            if (index * THREADS + threadIdx.x < width)
                each(index * THREADS + threadIdx.x, held[index], factors[index]);
#pragma unroll 8
        for (int column = HELD * THREADS + threadIdx.x; column < width; column += THREADS)
            each(column, x[column], weight ? weight[column] : 1);
    };
    if (centred) {
        visit([&](int, float value, float) { mean += value; });
        mean = block_reduce(mean, Sum()) / width;
    }
    visit([&](int, float value, float) { sum = fmaf(value - mean, value - mean, sum); });
    float gain = 1 / sqrtf(block_reduce(sum, Sum()) / width + epsilon);
    visit([&](int column, float value, float factor) { out[column] = (value - mean) * gain * factor; });
}

KERNEL(row_norms, REDUCING, const float* x, float* norms, int columns) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns;
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x; column < columns; column += THREADS) sum = fmaf(x[column], x[column], sum);
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) norms[blockIdx.x] = sqrtf(sum);
}

// Each block works out the limit for itself: so many `times` the geometric mean of the norms above zero.
KERNEL(limit_rows, REDUCING, float* x, const float* norms, int columns, float times) {
    wait_for_inputs();
    float logs = 0, count = 0;
    for (int row = threadIdx.x; row < gridDim.x; row += THREADS)
        if (norms[row] > 0) logs += logf(norms[row]), count += 1;
    logs = block_reduce(logs, Sum());
    float limit = times * expf(logs / block_reduce(count, Sum())), norm = norms[blockIdx.x];
    x += i64(blockIdx.x) * columns;
    for (int column = threadIdx.x; norm > limit && column < columns; column += THREADS)
        x[column] *= limit / norm;
}

// A `y_stride` of zero adds one row to all.
KERNEL(add, ELEMENTWISE, float* x, const float* y, int columns, int y_stride, float factor) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns, y += i64(blockIdx.x) * y_stride;
    for_own_columns(columns, [&](int column) { x[column] += factor * y[column]; });
}

KERNEL(scale, ELEMENTWISE, float* x, int columns, float factor) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) { x[column] *= factor; });
}

// Joins the shares of a product that was split along its columns.
KERNEL(sum_shares, ELEMENTWISE, const float* shares, float* out, int columns, int count) {
    wait_for_inputs();
    shares += i64(blockIdx.x) * columns, out += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) {
        float sum = 0;
#pragma unroll 2
        for (int share = 0; share < count; share++) sum += shares[i64(share) * gridDim.x * columns + column];
        out[column] = sum;
    });
}

KERNEL(swiglu, ELEMENTWISE, float* gate, const float* up, int columns, float limit, float sharpness,
       float offset) {
    wait_for_inputs();
    gate += i64(blockIdx.x) * columns, up += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) {
        // Comparisons, unlike `fminf`, let NaN through.
        float opening = gate[column], value = up[column];
        opening = opening > limit ? limit : opening;
        value = value > limit ? limit : value < -limit ? -limit : value;
        gate[column] = opening * sigmoid(sharpness * opening) * (value + offset);
    });
}

// The same numbers as the host gives `Gate`.
enum Gate { SIGMOID_GATE, GELU_GATE, RELU_GATE, LINEAR_GATE, ROOT_SIGMOID_GATE };

DEVICE float factor_of(float opening, int kind) {
    if (kind == SIGMOID_GATE) return sigmoid(opening);
    if (kind == GELU_GATE)
        return opening * sigmoid(1.595769f * (opening + 0.044715f * opening * opening * opening));
    if (kind == RELU_GATE) return opening < 0 ? 0 : opening;
    if (kind == LINEAR_GATE) return opening;
    float root = fabsf(opening) < 1e-6f ? 1e-3f : sqrtf(fabsf(opening));
    return sigmoid(opening < 0 ? -root : root);
}

// `gate_columns` is `columns`, or else one.
KERNEL(gate, ELEMENTWISE, float* x, const float* gates, int columns, int gate_columns, int kind) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns, gates += i64(blockIdx.x) * gate_columns;
    for_own_columns(columns,
                    [&](int column) { x[column] *= factor_of(gates[min(column, gate_columns - 1)], kind); });
}

KERNEL(soft_cap, ELEMENTWISE, float* x, int columns, float cap) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) { x[column] = cap * tanhf(x[column] / cap); });
}

KERNEL(rotate_halves, PLAIN, float* x, const int* positions, int heads, IN_PLACE Rope rope) {
    wait_for_inputs();
    int index = blockIdx.y * THREADS + threadIdx.x, pair = index % rope.pairs;
    if (index >= heads * rope.pairs) return;
    float* first = x + (i64(blockIdx.x) * heads + index / rope.pairs) * rope.head_dim + pair;
    rope.turn(first[0], first[rope.pairs], pair, positions[blockIdx.x]);
}

KERNEL(rotate, PLAIN, float* x, const int* positions, int heads, IN_PLACE Rope rope) {
    wait_for_inputs();
    int index = blockIdx.y * THREADS + threadIdx.x, head = index / rope.pairs;
    if (head < heads)
        rope.rotate(x + (i64(blockIdx.x) * heads + head) * rope.head_dim, index % rope.pairs,
                    positions[blockIdx.x]);
}

// Rows of `out` are `stride` long, and zero past `rows`.
KERNEL(transpose, (Shape{THREADS, sizeof(float[32][33]), 32}), const float* x, float* out, int rows,
       int columns, int stride) {
    wait_for_inputs();
    float (&square)[32][33] = shared<float[32][33]>();
    int first_row = blockIdx.x * 32, first_column = blockIdx.y * 32, lane = lane_index();
#pragma unroll
    for (int part = 0; part < 32; part += WARPS) {
        int line = part + warp_index();
        bool inside = first_row + line < rows && first_column + lane < columns;
        square[line][lane] = inside ? x[i64(first_row + line) * columns + first_column + lane] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < 32; part += WARPS) {
        int line = part + warp_index();
        if (first_column + line < columns && first_row + lane < stride)
            out[i64(first_column + line) * stride + first_row + lane] = square[lane][line];
    }
}

// Stores a run's last rows in its ring: `width` values of `first`, then of `second` if there is one.
// Here `blockIdx.x` counts back from the run's last row.
KERNEL(remember, ELEMENTWISE, const float* first, const float* second, int width, int stride, int ring_stride,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    if (blockIdx.x >= min(run.rows, run.state_rows)) return;
    int offset = run.rows - 1 - blockIdx.x;
    i64 from = i64(run.first_row + offset) * stride;
    float* to = run.state + i64((run.first_position + offset) % run.state_rows) * ring_stride;
    for_own_columns(width, [&](int column) {
        to[column] = first[from + column];
        if (second) to[width + column] = second[from + column];
    });
}
