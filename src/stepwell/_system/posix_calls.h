/* system.h for Linux and macOS. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/epoll.h>
#endif

static inline double monotonic(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
}

static inline int current_core(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return 0;
#endif
}

static inline void yield_core(void) { sched_yield(); }

static inline bool has_given_way(_Atomic int64_t *switches) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return atomic_exchange(switches, usage.ru_nivcsw) != usage.ru_nivcsw;
}

/* Pipes */

typedef int Descriptor;

static inline bool has_input(Descriptor from) { return poll(&(struct pollfd){from, POLLIN, 0}, 1, 0); }

static inline Py_ssize_t read_in_time(Descriptor from, void *buffer, int room, int milliseconds) {
    int ready = poll(&(struct pollfd){from, POLLIN, 0}, 1, milliseconds);
    Py_ssize_t size = ready > 0 ? read(from, buffer, room) : -1;
    return size >= 0 ? size : !ready || errno == EINTR ? NO_INPUT_YET : -errno;
}

static inline Py_ssize_t write_what_fits(Descriptor to, const void *data, Py_ssize_t size) {
    Py_ssize_t written = write(to, data, size);
    return Py_MAX(written, 0);
}

static inline bool has_other_event(int epoll, Descriptor usual, int milliseconds) {
#ifdef __linux__
    struct epoll_event events[2];
    int found = epoll_wait(epoll, events, 2, milliseconds);
    return found > 1 || (found == 1 && events[0].data.fd != usual);
#else
    return (void)epoll, (void)usual, (void)milliseconds, false;
#endif
}

static inline PyObject *raise_system_error(int number) {
    errno = number;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Threads */

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Monitor;

static inline void monitor_init(Monitor *self) {
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
}
static inline void monitor_lock(Monitor *self) { pthread_mutex_lock(&self->lock); }
static inline void monitor_unlock(Monitor *self) { pthread_mutex_unlock(&self->lock); }
static inline void monitor_wait(Monitor *self) { pthread_cond_wait(&self->changed, &self->lock); }
static inline void monitor_notify(Monitor *self) { pthread_cond_signal(&self->changed); }

typedef struct {
    void (*function)(void *);
    void *argument;
    pthread_t handle;
} Thread;

static inline void *thread_main(void *thread) {
    ((Thread *)thread)->function(((Thread *)thread)->argument);
    return NULL;
}

/* Returns 0 or an error number. */
static inline int thread_start(Thread *self) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&self->handle, &attributes, thread_main, self);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static inline void thread_join(Thread *self) { pthread_join(self->handle, NULL); }

static inline int64_t current_process(void) { return getpid(); }
