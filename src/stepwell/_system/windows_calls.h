/* system.h for Windows, where pipes and bells are pairs of sockets. */
#define WIN32_LEAN_AND_MEAN
#define NOGDI /* It would define ERROR. */
#include <winsock2.h>

static inline double monotonic(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

static inline int current_core(void) {
    PROCESSOR_NUMBER core;
    GetCurrentProcessorNumberEx(&core);
    return 64 * core.Group + core.Number;
}

static inline void yield_core(void) { SwitchToThread(); }

/* There is no cheap count of a process's switches. */
static inline bool has_given_way(_Atomic int64_t *switches) { return (void)switches, true; }

/* Pipes */

typedef intptr_t Descriptor;

static inline int poll_for_input(Descriptor from, int milliseconds) {
    return WSAPoll(&(WSAPOLLFD){(SOCKET)from, POLLRDNORM, 0}, 1, milliseconds);
}

static inline bool has_input(Descriptor from) { return poll_for_input(from, 0); }

static inline Py_ssize_t read_in_time(Descriptor from, void *buffer, int room, int milliseconds) {
    int ready = poll_for_input(from, milliseconds);
    int size = ready > 0 ? recv((SOCKET)from, buffer, room, 0) : -1;
    if (size >= 0) return size;
    int error = WSAGetLastError();
    if (!ready || error == WSAEWOULDBLOCK) return NO_INPUT_YET;
    /* The sockets of a process that is killed are reset, and not closed in order. */
    return error == WSAECONNRESET || error == WSAECONNABORTED ? 0 : -error;
}

static inline Py_ssize_t write_what_fits(Descriptor to, const void *data, Py_ssize_t size) {
    int written = send((SOCKET)to, data, (int)Py_MIN(size, INT_MAX), 0);
    return Py_MAX(written, 0);
}

static inline bool has_other_event(int epoll, Descriptor usual, int milliseconds) {
    return (void)epoll, (void)usual, (void)milliseconds, false;
}

static inline PyObject *raise_system_error(int number) { return PyErr_SetFromWindowsErr(number); }

/* Threads */

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
} Monitor;

static inline void monitor_init(Monitor *self) {
    InitializeSRWLock(&self->lock);
    InitializeConditionVariable(&self->changed);
}
static inline void monitor_lock(Monitor *self) { AcquireSRWLockExclusive(&self->lock); }
static inline void monitor_unlock(Monitor *self) { ReleaseSRWLockExclusive(&self->lock); }
static inline void monitor_wait(Monitor *self) {
    SleepConditionVariableSRW(&self->changed, &self->lock, INFINITE, 0);
}
static inline void monitor_notify(Monitor *self) { WakeConditionVariable(&self->changed); }

typedef struct {
    void (*function)(void *);
    void *argument;
    HANDLE handle;
} Thread;

static inline DWORD WINAPI thread_main(void *thread) {
    ((Thread *)thread)->function(((Thread *)thread)->argument);
    return 0;
}

/* Returns 0 or an error number. */
static inline int thread_start(Thread *self) {
    self->handle =
        CreateThread(NULL, STACK_BYTES, thread_main, self, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return self->handle ? 0 : (int)GetLastError();
}

static inline void thread_join(Thread *self) {
    WaitForSingleObject(self->handle, INFINITE);
    CloseHandle(self->handle);
}

static inline int64_t current_process(void) { return GetCurrentProcessId(); }
