// Preloaded into llama.cpp's programs. They print through a thread that they do not wait for when they
// exit, so on a busy machine their last lines, which hold the results, are lost.

struct common_log;
// Weak, because some of the programs have no such log.
__attribute__((weak)) common_log * common_log_main();
__attribute__((weak)) void common_log_pause(common_log *);

// Pausing prints what is queued, and then joins the thread.
__attribute__((destructor)) static void drain() {
    if (common_log_main && common_log_pause) {
        common_log_pause(common_log_main());
    }
}
