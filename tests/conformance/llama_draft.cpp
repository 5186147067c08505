// llama_draft MODEL.gguf DRAFT.gguf TOKENS.i32 DEPTH OUT.f32
//
// Runs the multi-token prediction head in DRAFT, which may be MODEL, over one sequence of tokens (raw
// int32), in F32 on the CPU. For each token but the first it writes DEPTH rows of logits: the head's when
// given the model's state before that token, and then those for the tokens that follow, for which it is
// given its own state. Rows past the end of the text are zero.

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

static void require(bool ok, const char * what) {
    if (!ok) {
        std::fprintf(stderr, "llama_draft: cannot %s\n", what);
        std::exit(1);
    }
}

static llama_context * open(const char * path, size_t tokens, bool drafts) {
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    // Its kernels for AMX crash on some tiny models.
    loading.use_extra_bufts = false;
    loading.load_mtp = drafts;
    llama_model * model = llama_model_load_from_file(path, loading);
    require(model != nullptr, "load a model");

    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = tokens;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.op_offload = false;
    params.ctx_type = drafts ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
    llama_context * context = llama_init_from_model(model, params);
    require(context != nullptr, "create a context");
    llama_set_embeddings_nextn(context, true, drafts);
    return context;
}

static void feed(llama_context * head, llama_token token, llama_pos position, const std::vector<float> & state) {
    llama_batch_ext * batch = llama_batch_ext_init(head);
    const int32_t row = llama_batch_ext_add_token(batch, 0, token);
    const llama_pos axes[] = {position, position, position, 0};
    require(row >= 0 && llama_batch_ext_set_pos(batch, row, axes) &&
                llama_batch_ext_set_embd_state(batch, row, {state.data(), 1, state.size()}) &&
                llama_batch_ext_set_output_logits(batch, row, true) &&
                llama_process(head, LLAMA_PROCESS_TYPE_DECODE, batch) == 0,
            "run the draft head");
    llama_batch_ext_free(batch);
}

int main(int argc, char ** argv) {
    require(argc == 6, "run without MODEL.gguf DRAFT.gguf TOKENS.i32 DEPTH OUT.f32");
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
    }, nullptr);
    llama_backend_init();
    std::vector<llama_token> tokens;
    std::ifstream in(argv[3], std::ios::binary);
    for (llama_token token; in.read(reinterpret_cast<char *>(&token), sizeof token);) {
        tokens.push_back(token);
    }
    const int count = tokens.size(), depth = std::atoi(argv[4]);
    llama_context * model = open(argv[1], count, false), * head = open(argv[2], count, true);
    const int width = llama_model_n_embd_out(llama_get_model(head));
    const std::vector<float> zeros(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(head))));

    std::vector<int8_t> wanted(count, 1);
    llama_batch all = llama_batch_get_one(tokens.data(), count);
    all.logits = wanted.data();
    require(llama_decode(model, all) == 0, "run the model");

    std::ofstream out(argv[5], std::ios::binary);
    for (int first = 1; first < count; ++first) {
        require(llama_memory_seq_rm(llama_get_memory(head), 0, first - 1, -1), "rewind the draft head");
        const float * state = llama_get_embeddings_nextn_ith(model, first - 1);
        for (int token = first; token < first + depth; ++token) {
            const float * logits = zeros.data();
            if (token < count) {
                feed(head, tokens[token], token - 1, {state, state + width});
                logits = llama_get_logits_ith(head, 0);
                state = llama_get_embeddings_nextn_ith(head, 0);
            }
            out.write(reinterpret_cast<const char *>(logits), zeros.size() * sizeof(float));
        }
    }
    out.close();
    require(out.good(), "write the logits");
}
