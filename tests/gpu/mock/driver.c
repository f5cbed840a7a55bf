// A stand-in for NVIDIA's driver, so that IREE's real cuda runtime can run where there is no GPU.
//
// Device memory is a file that the process which runs the kernels (device.py) maps too. Every call is done when it returns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define ERRORS(E) \
  E(INVALID_VALUE, 1) E(OUT_OF_MEMORY, 2) E(DEVICE_UNAVAILABLE, 46) E(INVALID_CONTEXT, 201) \
  E(UNSUPPORTED_PTX_VERSION, 222) E(LAUNCH_FAILED, 719) E(STREAM_CAPTURE_UNSUPPORTED, 900)
#define CODE(name, code) name = code,
#define NAME(name, code) [code] = "CUDA_ERROR_" #name,
enum { OK = 0, ERRORS(CODE) HEADER = 256 };
static const size_t SPACE = 1ul << 32;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file;
static char *memory;
static size_t top, used, code_size;
static FILE *device;
long allocations, launches, graph_launches, double_frees;
long interprets;  // Whether tankrun's kernels run from their source, in Triton's interpreter, and not from their PTX.

static long setting(const char *name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
static size_t capacity(void) { return setting("MOCK_CUDA_MEGABYTES", 2048) << 20; }
static int succeed(void) { return OK; }
static int handle(void **result) { *result = &lock; return OK; }

int cuInit(unsigned flags) {
  if (!memory && !ftruncate(file = memfd_create("device", 0), SPACE))
    memory = mmap(NULL, SPACE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return OK;
}
int cuGetErrorName(int code, const char **name) { *name = (const char *[]){ERRORS(NAME)}[code]; return OK; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_CUDA_VERSION", 12080); return OK; }
int cuDeviceGetCount(int *count) { *count = 2; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Mock %s", device ? "A100" : "H100"); return OK; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device + 1, 16); return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute <= 4 ? 1024 : attribute == 75 ? 9 - device : attribute == 76 ? 0 : attribute == 97 ? 227 << 10 : 1;
  return OK;
}

// Each thread has a stack of contexts, and a context is its device's index plus one.
static __thread long contexts[16], depth;
// MOCK_CUDA_EXCLUSIVE names a file. Its lock admits one process, as the compute mode EXCLUSIVE_PROCESS does.
int cuDevicePrimaryCtxRetain(long *context, int device) {
  static int gate;
  const char *path = getenv("MOCK_CUDA_EXCLUSIVE");
  if (path && flock(gate = gate ?: open(path, O_CREAT | O_CLOEXEC, 0600), LOCK_EX | LOCK_NB)) return DEVICE_UNAVAILABLE;
  *context = device + 1;
  return OK;
}
int cuCtxSetCurrent(long context) { contexts[depth] = context; return OK; }
int cuCtxPushCurrent_v2(long context) { contexts[++depth] = context; return OK; }
int cuCtxPopCurrent_v2(long *context) { *context = contexts[depth--]; return OK; }

int cuStreamCreate(void **stream, unsigned flags) { return handle(stream); }
int cuEventCreate(void **event, unsigned flags) { return handle(event); }
int cuMemPoolCreate(void **pool, void *properties) { return handle(pool); }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return OK; }

// Fresh memory is full of NaN, and so is the gap before it.
int cuMemAlloc(char **pointer, size_t size) {
  if (!contexts[depth]) return INVALID_CONTEXT;
  pthread_mutex_lock(&lock);
  size_t room = HEADER + (size + HEADER - 1) / HEADER * HEADER;
  int fits = used + size <= capacity() && top + room + HEADER <= SPACE - code_size;
  if (fits) {
    memset(memory + top, 0xFF, room);
    *pointer = memory + top + HEADER;
    memcpy(*pointer - HEADER / 2, (size_t[]){size, room}, 2 * sizeof size);
    top += room, used += size, allocations++;
  }
  pthread_mutex_unlock(&lock);
  return fits ? OK : OUT_OF_MEMORY;
}
// IREE's caching allocator frees twice, and the real driver refuses the second time.
int cuMemFree(char *pointer) {
  size_t size = __atomic_exchange_n((size_t *)(pointer - HEADER / 2), 0, __ATOMIC_SEQ_CST);
  double_frees += !size;
  memset(pointer, 0xFF, size);
  __atomic_sub_fetch(&used, size, __ATOMIC_SEQ_CST);
  return OK;
}
int cuMemAlloc_v2(char **pointer, size_t size) { return cuMemAlloc(pointer, size); }
int cuMemFree_v2(char *pointer) { return cuMemFree(pointer); }
int cuMemAllocManaged(char **pointer, size_t size, unsigned flags) { return cuMemAlloc(pointer, size); }
int cuMemAllocFromPoolAsync(char **pointer, size_t size, void *pool, void *stream) { return cuMemAlloc(pointer, size); }
int cuMemFreeAsync(char *pointer, void *stream) { return cuMemFree(pointer); }
int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) { return posix_memalign(pointer, HEADER, size); }
int cuMemHostGetDevicePointer(void **device, void *host, unsigned flags) { *device = host; return OK; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *total = capacity(), *free = *total - used; return OK; }

// Work is done at once, unless this thread is capturing a graph, which is a list of it.
typedef struct Work { struct Work *next; char *launch, *to, *from; size_t size, width; uint32_t pattern; } Work;
static __thread Work *graph, **graph_end;
static int launch_now(const char *launch);

static int submit(Work work) {
  if (graph_end) {
    *(*graph_end = malloc(sizeof work)) = work;
    graph_end = &(*graph_end)->next;
  } else if (work.launch) return launch_now(work.launch);
  else if (work.from) memmove(work.to, work.from, work.size);
  else for (size_t at = 0; at < work.size; at += work.width) memcpy(work.to + at, &work.pattern, work.width);
  return OK;
}
int cuStreamBeginCapture_v2(void *stream, int mode) { graph = NULL, graph_end = &graph; return OK; }
int cuStreamEndCapture(void *stream, Work **captured) { *captured = graph, graph_end = NULL; return OK; }
int cuStreamIsCapturing(void *stream, int *status) { *status = !!graph_end; return OK; }
int cuGraphInstantiateWithFlags(Work **ready, Work *captured, uint64_t flags) { *ready = captured; return OK; }
int cuGraphLaunch(Work *work, void *stream) {
  int status = graph_end ? STREAM_CAPTURE_UNSUPPORTED : OK;
  for (graph_launches++; work && !status; work = work->next) status = submit(*work);
  return status;
}

#define COPY(name) \
  int name(char *to, char *from, size_t size, void *stream) { return submit((Work){.to = to, .from = from, .size = size}); }
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2)
#define FILL(bits) \
  int cuMemsetD##bits##Async(char *to, uint##bits##_t value, size_t count, void *stream) { \
    return submit((Work){.to = to, .size = count * bits / 8, .width = bits / 8, .pattern = value}); \
  }
FILL(8) FILL(16) FILL(32)
#define NOTHING_TO_DO(name) int name(void) { return OK; }
NOTHING_TO_DO(cuEventDestroy_v2) NOTHING_TO_DO(cuGraphDestroy) NOTHING_TO_DO(cuGraphExecDestroy)
NOTHING_TO_DO(cuModuleUnload) NOTHING_TO_DO(cuStreamDestroy_v2)
// A capture may not wait for work that is outside it, and an event that is recorded in one is of no use afterwards.
#define NOT_IN_A_CAPTURE(name) int name(void) { return graph_end ? STREAM_CAPTURE_UNSUPPORTED : OK; }
NOT_IN_A_CAPTURE(cuEventRecord) NOT_IN_A_CAPTURE(cuEventSynchronize)
NOT_IN_A_CAPTURE(cuStreamSynchronize) NOT_IN_A_CAPTURE(cuStreamWaitEvent)

// Modules and functions are kept at the far end of the device's memory. A module is its text.
typedef struct { char *module, *entry; unsigned most_shared; } Function;
static void *keep(const void *data, size_t size) {
  return memcpy(memory + SPACE - __atomic_add_fetch(&code_size, (size + 7) / 8 * 8, __ATOMIC_SEQ_CST), data, size);
}
// CUDA 12.n reads PTX up to version 8.n.
int cuModuleLoadDataEx(char **module, const char *text) {
  int major, minor, supported;
  sscanf(strstr(text, ".version"), ".version %d.%d", &major, &minor), cuDriverGetVersion(&supported);
  *module = keep(text, strlen(text) + 1);
  return 1000 * (major + 4) + 10 * minor > supported ? UNSUPPORTED_PTX_VERSION : OK;
}
int cuModuleLoadData(char **module, const char *text) { return cuModuleLoadDataEx(module, text); }
int cuModuleGetFunction(Function **function, char *module, const char *name) {
  char entry[512];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  *function = keep(&(Function){module, strstr(module, entry), 48 << 10}, sizeof **function);
  return (*function)->entry ? OK : INVALID_VALUE;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) { function->most_shared = value; return OK; }

static void start_device(void) {
  int ends[2];
  char command[4096];
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  snprintf(command, sizeof command, "exec %s %d %lu", getenv("MOCK_CUDA_DEVICE"), file, (unsigned long)memory);
  if (!fork()) {
    dup2(ends[1], 0), dup2(ends[1], 1);
    _exit(execl("/bin/sh", "sh", "-c", command, NULL));
  }
  close(ends[1]);
  device = fdopen(ends[0], "w");
}

// After a kernel has faulted, the context is lost.
int fault;
int cuCtxSynchronize(void) { return fault; }

static int launch_now(const char *launch) {
  char reply;
  if (fault) return fault;
  pthread_mutex_lock(&lock);
  if (!device) start_device();
  fprintf(device, "%ld %s", interprets, launch), fflush(device);
  int is_done = read(fileno(device), &reply, 1) == 1;
  launches++;
  pthread_mutex_unlock(&lock);
  return fault = is_done ? OK : LAUNCH_FAILED;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void *stream, uint64_t **parameters, void **extra) {
  if (!x || !y || !z || y > 65535 || z > 65535 || shared > function->most_shared) return INVALID_VALUE;
  char *launch, *at = function->entry, *end = strchr(at, ')');
  size_t length;
  FILE *text = open_memstream(&launch, &length);
  fprintf(text, "%lu %u %u %u %u %u %u %u", (unsigned long)function, x, y, z, threads_x, threads_y, threads_z, shared);
  while ((at = memmem(at + 1, end - at, ".param", 6))) fprintf(text, " %lu", **parameters++);
  fprintf(text, "\n"), fclose(text);
  return submit((Work){.launch = launch});
}
int cuLaunchKernelEx(unsigned *n, Function *function, uint64_t **parameters, void **extra) {
  return cuLaunchKernel(function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], NULL, parameters, extra);
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  Dl_info self;
  dladdr(succeed, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name) ?: (void *)succeed;
  return OK;
}
