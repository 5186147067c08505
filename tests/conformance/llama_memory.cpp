// llama_memory MODEL CONTEXT: prints the bytes that llama.cpp would allocate with its programs' defaults.
#include <cstdio>
#include <cstdlib>

#include "llama.h"
#include "../src/llama-ext.h"

int main(int argc, char ** argv) {
    if (argc != 3) return 2;
    llama_backend_init();
    llama_model_params model_params = llama_model_default_params();
    model_params.no_alloc = true;
    model_params.load_mode = LLAMA_LOAD_MODE_NONE;
    model_params.use_extra_bufts = false;
    llama_model * model = llama_model_load_from_file(argv[1], model_params);
    if (!model) return 1;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = atoi(argv[2]);
    params.swa_full = false;
    llama_context * context = llama_init_from_model(model, params);
    if (!context) return 1;
    size_t weights = 0, state = 0, working = 0;
    for (const auto & [type, bytes] : llama_get_memory_breakdown(context)) {
        weights += bytes.model;
        state += bytes.context;
        working += bytes.compute;
    }
    printf("weights %zu state %zu working %zu\n", weights, state, working);
}
