// Preloaded into a program, it writes a line to stderr for each flush and each rename.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <string>

extern "C" int fsync(int descriptor) {
    char path[4096] = {};
    if (readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path, sizeof path - 1) > 0) {
        dprintf(2, "FLUSH %s\n", path);
    }
    return reinterpret_cast<int (*)(int)>(dlsym(RTLD_NEXT, "fsync"))(descriptor);
}

extern "C" int rename(const char* from, const char* to) noexcept {
    dprintf(2, "RENAME %s %s\n", from, to);
    return reinterpret_cast<int (*)(const char*, const char*)>(dlsym(RTLD_NEXT, "rename"))(from, to);
}
