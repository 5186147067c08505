// A stand-in for libcuda: the calls that denforge makes, over the kernels compiled for this processor.
//
//   EMULATOR_CARDS        how many there are (1)
//   EMULATOR_DRIVER       the driver's version (12080)
//   EMULATOR_CAPABILITY   ten times the compute capability (80)
//   EMULATOR_MEMORY       the card's bytes (4 GiB)
//   EMULATOR_GRANULE      the unit that reserved addresses are mapped in (64 KiB); 0 if the card cannot
//   EMULATOR_TRACE        1 tells stderr of launches, graphs, downloads, and uploads beside queued work
//
// Work is queued, and runs only when something waits for its stream. So a missing wait gives wrong values.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "emulator.h"

std::vector<Function*>& functions() {
    static std::vector<Function*> all;
    return all;
}

long setting(const char* name, long fallback) { return getenv(name) ? atol(getenv(name)) : fallback; }

namespace {

typedef unsigned char* Address;
typedef std::deque<std::function<Status()>> Work;

struct Stream {
    Work queued, *captured = nullptr;
    // How much work it has begun.
    size_t begun = 0;
    bool computing = false;
};

// A point in a stream's work.
struct Event {
    Stream* stream = nullptr;
    size_t work = 0;
};

struct Reservation {
    size_t bytes, mapped = 0, accessible = 0;
};

struct LaunchConfig {
    Dim3 grid, block;
    unsigned shared_bytes;
    Stream* stream;
};

std::mutex mutex;
std::map<Address, std::unique_ptr<Guarded>> allocations;
std::map<Address, size_t> pinned;
std::map<Address, Reservation> reservations;
std::set<Stream*> streams;
size_t used_bytes;
// A kernel's failure spoils the context for good.
Status failure;
thread_local bool has_context;

size_t total_bytes() { return setting("EMULATOR_MEMORY", 4l << 30); }

void trace(const char* event) {
    if (setting("EMULATOR_TRACE", 0)) fprintf(stderr, "emulator: %s\n", event);
}

size_t granule() { return setting("EMULATOR_GRANULE", 64 << 10); }

// The last one that starts at or before the address.
template <class Map> typename Map::value_type* holder(Map& map, Address address) {
    auto after = map.upper_bound(address);
    return after == map.begin() ? nullptr : &*--after;
}

bool is_allocated(Address address, size_t bytes) {
    auto allocation = holder(allocations, address);
    auto reservation = holder(reservations, address);
    return (allocation && address + bytes <= allocation->first + allocation->second->bytes) ||
           (reservation && address + bytes <= reservation->first + reservation->second.accessible);
}

Status enqueue(Stream* stream, std::function<Status()> work) {
    (stream->captured ? *stream->captured : stream->queued).push_back(std::move(work));
    return SUCCESS;
}

// Runs no more than it must, so that other work stays undone until something waits for that too.
Status reach(Event event) {
    Stream* stream = event.stream;
    if (!streams.count(stream)) return failure;
    while (stream->begun < event.work) {
        auto work = std::move(stream->queued.front());
        stream->queued.pop_front(), stream->begun++;
        failure = failure ? failure : work();
    }
    stream->computing &= !stream->queued.empty();
    return failure;
}

Event end_of(Stream* stream) { return {stream, stream->begun + stream->queued.size()}; }

Status finish(Stream* stream) { return stream->captured ? CAPTURE_UNSUPPORTED : reach(end_of(stream)); }

Status finish_all() {
    for (Stream* stream : streams)
        if (Status status = finish(stream)) return status;
    return SUCCESS;
}

Function* find_function(const std::string& ptx, const std::string& name) {
    for (Function* function : functions())
        if (name == function->name && ptx.find(".entry " + name + "(") != ptx.npos) return function;
    return nullptr;
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) Status
// Starts each call that needs a context.
#define ENTER                                 \
    std::lock_guard<std::mutex> lock(mutex);  \
    if (!has_context) return INVALID_CONTEXT; \
    if (failure) return failure

EXPORT cuInit(unsigned) { return setting("EMULATOR_CARDS", 1) ? SUCCESS : NO_DEVICE; }
EXPORT cuDriverGetVersion(int* version) { return *version = setting("EMULATOR_DRIVER", 12080), SUCCESS; }
EXPORT cuDeviceGetCount(int* count) { return *count = setting("EMULATOR_CARDS", 1), SUCCESS; }
EXPORT cuDeviceGet(int* device, int index) { return *device = index, SUCCESS; }
EXPORT cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "emulator"), SUCCESS; }
EXPORT cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, SUCCESS; }
EXPORT cuCtxSetCurrent(void* context) { return has_context = context == &mutex, SUCCESS; }

EXPORT cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    int capability = setting("EMULATOR_CAPABILITY", 80);
    *value = attribute == MULTIPROCESSORS ? 8 : attribute == MAJOR ? capability / 10 : capability % 10;
    return attribute == MULTIPROCESSORS || attribute == MAJOR || attribute == MINOR ? SUCCESS : INVALID_VALUE;
}

EXPORT cuGetErrorString(Status status, const char** text) {
    static const std::map<Status, const char*> texts = {
        {INVALID_VALUE, "invalid argument"},
        {OUT_OF_MEMORY, "out of memory"},
        {INVALID_CONTEXT, "no current context"},
        {INVALID_PTX, "the PTX is for another card"},
        {NOT_FOUND, "no such symbol"},
        {ILLEGAL_ADDRESS, "illegal memory access"},
        {MISALIGNED_ADDRESS, "misaligned address"},
        {LAUNCH_FAILED, "launch failure"},
        {CAPTURE_UNSUPPORTED, "not allowed during a capture"},
    };
    return texts.count(status) ? *text = texts.at(status), SUCCESS : INVALID_VALUE;
}

EXPORT cuModuleLoadData(std::string** module, const char* ptx) {
    ENTER;
    int target = 0, capability = setting("EMULATOR_CAPABILITY", 80);
    char suffix = 0;
    const char* line = strstr(ptx, ".target sm_");
    if (!line || sscanf(line, ".target sm_%d%c", &target, &suffix) != 2) return INVALID_PTX;
    if (suffix == 'a' ? target != capability : target > capability) return INVALID_PTX;
    return *module = new std::string(ptx), SUCCESS;
}

EXPORT cuModuleGetFunction(Function** function, std::string* module, const char* name) {
    ENTER;
    return (*function = find_function(*module, name)) ? SUCCESS : NOT_FOUND;
}

EXPORT cuModuleGetGlobal_v2(const int** address, size_t*, std::string* module, const char* name) {
    ENTER;
    Function* function = find_function(*module, std::string(name, strlen(name) - strlen("_shape")));
    return function ? *address = function->shape, SUCCESS : NOT_FOUND;
}

// The limit is that of the supported cards with the least shared memory.
EXPORT cuFuncSetAttribute(Function* function, int, int bytes) {
    ENTER;
    return bytes <= 99 << 10 ? function->shared_limit = bytes, SUCCESS : INVALID_VALUE;
}

// Capabilities 8.0 and 9.0 have more shared memory than the others, and each block takes 1 KiB for itself.
EXPORT cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, size_t shared_bytes) {
    ENTER;
    int capability = setting("EMULATOR_CAPABILITY", 80);
    int room = (capability == 80 ? 164 : capability == 90 ? 228 : 100) << 10;
    return *blocks = std::min(1536 / threads, room / int(shared_bytes + 1024)), SUCCESS;
}

EXPORT cuMemGetInfo_v2(size_t* free, size_t* total) {
    ENTER;
    return *total = total_bytes(), *free = *total - used_bytes, SUCCESS;
}

EXPORT cuMemAlloc_v2(Address* address, size_t bytes) {
    ENTER;
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > total_bytes() - used_bytes) return OUT_OF_MEMORY;
    auto memory = std::make_unique<Guarded>(bytes);
    used_bytes += bytes, *address = memory->start, allocations[*address] = std::move(memory);
    return SUCCESS;
}

EXPORT cuMemFree_v2(Address address) {
    ENTER;
    if (!allocations.count(address)) return INVALID_VALUE;
    return used_bytes -= allocations[address]->bytes, allocations.erase(address), SUCCESS;
}

EXPORT cuMemGetAllocationGranularity(size_t* bytes, const void*, int) {
    ENTER;
    return (*bytes = granule()) ? SUCCESS : INVALID_VALUE;
}

// An inaccessible granule follows each reservation.
EXPORT cuMemAddressReserve(Address* address, size_t bytes, size_t, Address, unsigned long long) {
    ENTER;
    if (bytes == 0 || bytes % granule()) return INVALID_VALUE;
    void* start = mmap(nullptr, bytes + granule(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    return reservations[*address = static_cast<Address>(start)] = {bytes}, SUCCESS;
}

EXPORT cuMemAddressFree(Address address, size_t bytes) {
    ENTER;
    auto found = reservations.find(address);
    if (found == reservations.end() || found->second.bytes != bytes || found->second.mapped)
        return INVALID_VALUE;
    return munmap(address, bytes + granule()), reservations.erase(found), SUCCESS;
}

// A handle is its size. Its memory counts as used until it is unmapped.
EXPORT cuMemCreate(size_t* handle, size_t bytes, const void*, unsigned long long) {
    ENTER;
    if (bytes == 0 || bytes % granule()) return INVALID_VALUE;
    if (bytes > total_bytes() - used_bytes) return OUT_OF_MEMORY;
    return used_bytes += bytes, *handle = bytes, SUCCESS;
}

EXPORT cuMemRelease(size_t) { return SUCCESS; }

// Reservations are mapped from their start on, with no gaps.
EXPORT cuMemMap(Address address, size_t bytes, size_t, size_t handle, unsigned long long) {
    ENTER;
    auto found = holder(reservations, address);
    if (!found || handle != bytes || address != found->first + found->second.mapped) return INVALID_VALUE;
    trace("mapping");
    return (found->second.mapped += bytes) <= found->second.bytes ? SUCCESS : INVALID_VALUE;
}

EXPORT cuMemSetAccess(Address address, size_t bytes, const void*, size_t) {
    ENTER;
    auto found = holder(reservations, address);
    if (!found || address + bytes != found->first + found->second.mapped) return INVALID_VALUE;
    if (mprotect(address, bytes, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    return memset(address, 0xFF, bytes), found->second.accessible += bytes, SUCCESS;
}

EXPORT cuMemUnmap(Address address, size_t bytes) {
    ENTER;
    auto found = reservations.find(address);
    if (found == reservations.end() || found->second.mapped != bytes) return INVALID_VALUE;
    return mprotect(address, bytes, PROT_NONE), used_bytes -= bytes, found->second = {found->second.bytes},
                                                                     SUCCESS;
}

EXPORT cuMemHostAlloc(Address* address, size_t bytes, unsigned) {
    ENTER;
    return pinned[*address = static_cast<Address>(malloc(bytes))] = bytes, SUCCESS;
}

EXPORT cuMemFreeHost(Address address) {
    ENTER;
    return pinned.erase(address) ? free(address), SUCCESS : INVALID_VALUE;
}

// Pinned memory is read when the copy runs, and pageable memory at once.
EXPORT cuMemcpyHtoDAsync_v2(Address to, Address from, size_t bytes, Stream* stream) {
    ENTER;
    if (!is_allocated(to, bytes)) return INVALID_VALUE;
    if (pinned.count(from)) {
        for (Stream* other : streams)
            if (other != stream && other->computing) trace("uploading beside queued kernels");
        return enqueue(stream, [=] { return memcpy(to, from, bytes), SUCCESS; });
    }
    if (stream->captured) return CAPTURE_UNSUPPORTED;
    std::vector<unsigned char> staged(from, from + bytes);
    return enqueue(stream, [=] { return memcpy(to, staged.data(), bytes), SUCCESS; });
}

EXPORT cuMemcpyDtoHAsync_v2(Address to, Address from, size_t bytes, Stream* stream) {
    ENTER;
    if (!is_allocated(from, bytes)) return INVALID_VALUE;
    trace("downloading");
    Status status = finish(stream);
    return memcpy(to, from, bytes), status;
}

// Only kernels' shapes are read this way.
EXPORT cuMemcpyDtoH_v2(Address to, Address from, size_t bytes) {
    ENTER;
    return memcpy(to, from, bytes), SUCCESS;
}

EXPORT cuMemsetD32Async(unsigned* to, unsigned value, size_t count, Stream* stream) {
    ENTER;
    if (!is_allocated(reinterpret_cast<Address>(to), 4 * count)) return INVALID_VALUE;
    return enqueue(stream, [=] { return std::fill_n(to, count, value), SUCCESS; });
}

EXPORT cuStreamCreate(Stream** stream, unsigned) {
    ENTER;
    return streams.insert(*stream = new Stream), SUCCESS;
}

EXPORT cuStreamDestroy_v2(Stream* stream) {
    ENTER;
    Status status = finish(stream);
    return streams.erase(stream), delete stream, status;
}

EXPORT cuStreamSynchronize(Stream* stream) {
    ENTER;
    return finish(stream);
}

EXPORT cuEventCreate(Event** event, unsigned) {
    ENTER;
    return *event = new Event, SUCCESS;
}

EXPORT cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

EXPORT cuEventRecord(Event* event, Stream* stream) {
    ENTER;
    return stream->captured ? CAPTURE_UNSUPPORTED : (*event = end_of(stream), SUCCESS);
}

EXPORT cuEventSynchronize(Event* event) {
    ENTER;
    return reach(*event);
}

EXPORT cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ENTER;
    return stream->captured ? CAPTURE_UNSUPPORTED
                            : enqueue(stream, [point = *event] { return reach(point); });
}

EXPORT cuCtxSynchronize() {
    ENTER;
    return finish_all();
}

// `extra` has the arguments' address second, and their size's fourth.
EXPORT cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void**, void** extra) {
    ENTER;
    Address arguments = static_cast<Address>(extra[1]);
    size_t bytes = *static_cast<size_t*>(extra[3]);
    auto [grid, block, shared_bytes, stream] = *config;
    if (bytes != function->argument_bytes || shared_bytes > function->shared_limit) return INVALID_VALUE;
    if (block.x % 32 || block.x < 32 || int(block.x) > function->shape[0] || block.y * block.z != 1)
        return INVALID_VALUE;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return INVALID_VALUE;
    Launch launch = {function, grid, block.x, shared_bytes, {arguments, arguments + bytes}};
    stream->computing = true;
    trace(function->name);
    return enqueue(stream, [=] { return execute(launch); });
}

EXPORT cuStreamBeginCapture_v2(Stream* stream, int) {
    ENTER;
    trace("capturing a graph");
    return stream->captured ? CAPTURE_UNSUPPORTED : (stream->captured = new Work, SUCCESS);
}

EXPORT cuStreamEndCapture(Stream* stream, Work** graph) {
    ENTER;
    return (*graph = std::exchange(stream->captured, nullptr)) ? SUCCESS : INVALID_VALUE;
}

EXPORT cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) {
    return *executable = new Work(*graph), SUCCESS;
}

EXPORT cuGraphDestroy(Work* graph) { return delete graph, SUCCESS; }
EXPORT cuGraphExecDestroy(Work* executable) { return delete executable, SUCCESS; }

EXPORT cuGraphLaunch(Work* executable, Stream* stream) {
    ENTER;
    trace("replaying a graph");
    for (auto& work : *executable) enqueue(stream, work);
    return SUCCESS;
}
