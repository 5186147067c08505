// ggml_product stored|repacked TYPE TOKENS ROWS COLUMNS TIMES
//
// Repeats one matrix product on one thread, for counting its instructions. llama.cpp repacks the weights of
// some types as it loads them; for another type, `repacked` exits with 3.

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <strings.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

ggml_backend_buffer_type_t ggml_backend_cpu_repack_buffer_type();

int main(int argc, char ** argv) {
    int type = 0;
    while (argc == 7 && type < GGML_TYPE_COUNT && strcasecmp(ggml_type_name(ggml_type(type)), argv[2]) != 0) {
        ++type;
    }
    if (argc != 7 || type == GGML_TYPE_COUNT) {
        std::fputs("usage: ggml_product stored|repacked TYPE TOKENS ROWS COLUMNS TIMES\n", stderr);
        return 2;
    }
    ggml_cpu_init();
    const bool repacks = strcasecmp(argv[1], "repacked") == 0;
    const int64_t tokens = std::atol(argv[3]), rows = std::atol(argv[4]), columns = std::atol(argv[5]);
    ggml_context * weights = ggml_init({1 << 20, nullptr, true});
    ggml_tensor * weight = ggml_new_tensor_2d(weights, ggml_type(type), columns, rows);
    ggml_backend_alloc_ctx_tensors_from_buft(
        weights, repacks ? ggml_backend_cpu_repack_buffer_type() : ggml_backend_cpu_buffer_type());
    if (repacks && weight->extra == nullptr) {
        return 3;
    }
    const std::vector<uint8_t> bytes(ggml_nbytes(weight), 0x3C);
    ggml_backend_tensor_set(weight, bytes.data(), 0, bytes.size());

    ggml_context * context = ggml_init({64 << 20, nullptr, false});
    ggml_tensor * x = ggml_set_f32(ggml_new_tensor_2d(context, GGML_TYPE_F32, columns, tokens), 0.5f);
    ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, ggml_mul_mat(context, weight, x));
    ggml_cplan plan = ggml_graph_plan(graph, 1, nullptr);
    std::vector<uint8_t> scratch(plan.work_size);
    plan.work_data = scratch.data();
    for (int time = 0; time < std::atoi(argv[6]); ++time) {
        ggml_graph_compute(graph, &plan);
    }
    return 0;
}
