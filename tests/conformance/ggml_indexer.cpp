// ggml_indexer QUERIES KEYS THREADS
//
// Prints the GFLOP/s of ggml's lightning indexer at DeepSeek V4 Flash's sizes, and of the same scores
// composed from its plain operators. Keys are F32, and none is masked.

#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

namespace {

constexpr int64_t HEADS = 64, DEPTH = 128;

// The best of the runs that fit in a second.
double seconds(ggml_context * context, ggml_tensor * result, int threads) {
    ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, result);
    ggml_cplan plan = ggml_graph_plan(graph, threads, nullptr);
    std::vector<uint8_t> scratch(plan.work_size);
    plan.work_data = scratch.data();
    double best = INFINITY, total = 0;
    for (int runs = 0; runs < 3 || total < 1; ++runs) {
        const auto started = std::chrono::steady_clock::now();
        ggml_graph_compute(graph, &plan);
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
        best = std::min(best, taken.count());
        total += taken.count();
    }
    return best;
}

}  // namespace

int main(int argc, char ** argv) {
    if (argc != 4) {
        std::fputs("usage: ggml_indexer QUERIES KEYS THREADS\n", stderr);
        return 2;
    }
    const int64_t count = std::atol(argv[1]), length = std::atol(argv[2]);
    ggml_context * context = ggml_init({size_t(4 * (3 * HEADS * count * length) + (512 << 20)), nullptr, false});
    std::mt19937 random(1);
    const auto filled = [&](int64_t columns, int64_t rows, int64_t matrices) {
        ggml_tensor * tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, columns, rows, matrices);
        std::generate_n(ggml_get_data_f32(tensor), ggml_nelements(tensor), [&] { return random() / 4.3e9f - 0.5f; });
        return tensor;
    };
    ggml_tensor *queries = filled(DEPTH, HEADS, count), *keys = filled(DEPTH, 1, length), *weights = filled(HEADS, count, 1);
    ggml_tensor * mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, length, count);
    std::memset(mask->data, 0, ggml_nbytes(mask));
    ggml_tensor * fused = ggml_lightning_indexer(context, queries, keys, weights, mask);

    ggml_tensor * all = ggml_mul_mat(context, ggml_reshape_2d(context, keys, DEPTH, length), queries);
    all = ggml_relu_inplace(context, ggml_cont(context, ggml_permute(context, all, 1, 0, 2, 3)));
    all = ggml_mul_inplace(context, all, ggml_reshape_3d(context, weights, HEADS, 1, count));
    ggml_tensor * sums = ggml_reshape_2d(context, ggml_sum_rows(context, all), length, count);
    ggml_tensor * composed = ggml_add(context, sums, ggml_cast(context, mask, GGML_TYPE_F32));

    const double work = 2e-9 * count * HEADS * DEPTH * length;
    const double fused_rate = work / seconds(context, fused, std::atoi(argv[3]));
    const double composed_rate = work / seconds(context, composed, std::atoi(argv[3]));
    for (int64_t i = 0; i < count * length; ++i) {
        if (!(std::fabs(ggml_get_data_f32(fused)[i] - ggml_get_data_f32(composed)[i]) < 1e-3f)) {
            std::fputs("ggml_indexer: the two disagree\n", stderr);
            return 1;
        }
    }
    std::printf("%.1f %.1f\n", fused_rate, composed_rate);
    ggml_free(context);
    return 0;
}
