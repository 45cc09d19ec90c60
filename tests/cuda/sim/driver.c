/* Devices and contexts, and the faults and counters that the tests read. */
#include "sim.h"
#include <stdio.h>
#include <unistd.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
Context contexts[DEVICES];
__thread Context *current;
__thread long calls[5];
long live_objects;
int eager;
static long faults;

__attribute__((constructor)) static void start(void) { eager = !!getenv("SIM_EAGER"); }
__attribute__((destructor)) static void report(void) { if (faults) _exit(97); }

int fault(const char *where, const char *what, int code) {
    fprintf(stderr, "simulated driver: %s: %s\n", where, what);
    return __atomic_add_fetch(&faults, 1, __ATOMIC_RELAXED), code;
}

long sim_faults(void) { return __atomic_load_n(&faults, __ATOMIC_RELAXED); }
void sim_forgive_faults(long count) { __atomic_sub_fetch(&faults, count, __ATOMIC_RELAXED); }
long sim_live(void) { LOCKED; return live_objects; }
void sim_take_calls(long out[5]) { memcpy(out, calls, sizeof calls), memset(calls, 0, sizeof calls); }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) { return *count = eager ? 1 : DEVICES, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, (unsigned)ordinal < DEVICES ? 0 : INVALID_DEVICE; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 1, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = DEVICE_BYTES, 0; }
int cuDevicePrimaryCtxRetain(Context **out, int device) { LOCKED; return contexts[device].active++, *out = &contexts[device], 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { LOCKED; return contexts[device].active--, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { LOCKED; return *active = !!contexts[device].active, 0; }
int cuCtxGetCurrent(Context **out) { return *out = current, 0; }
int cuCtxSetCurrent(Context *context) { return current = context, 0; }
int cuCtxGetDevice(int *device) { return current ? *device = current - contexts, 0 : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { IN_CONTEXT; TRY(check_context_wait()); return finish_context(), 0; }
int cuGetErrorName(int code, const char **out) { return *out = "CUDA_ERROR", 0; }
int cuGetErrorString(int code, const char **out) { return *out = "an error of the simulated driver", 0; }
