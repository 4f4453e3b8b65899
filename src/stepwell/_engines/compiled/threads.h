/* Threads that share out a range of rows, with the calling thread as one of them.
 *
 * Each thread has a share of the range, which it claims a chunk at a time, and then it helps with
 * the others' shares. So rows mostly stay in one core's cache, and nobody waits for a core that is
 * slow or asleep. The caller waits only for chunks that are under way.
 */
#ifndef STEPWELL_ENGINES_THREADS_H
#define STEPWELL_ENGINES_THREADS_H

#include "stepwell/_transport/native.h"

/* A thread with nothing to do looks for work this long before it sleeps, since waking is slow. */
#define AWAKE_SECONDS 500e-6
/* A thread that gets a share wakes so many others, so the caller's cost does not grow with them. */
enum { FAN_OUT = 4 };

typedef void (*Job)(void *context, int64_t thread, int64_t start, int64_t stop);
typedef struct { int64_t op; _Atomic int64_t has_failures; int64_t has_run; } Cells; /* job.py */
typedef struct Threads Threads;

typedef struct {
    /* Whoever lowers this from above zero owns a chunk. The run cannot end before that chunk is
     * done, so its other fields can then be read, however late the thread has come. */
    _Alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    int64_t start, end; /* The numbers of its first chunk, and of the one after its last. */
    Threads *threads;

    /* Each thread sleeps by itself, so that a run wakes only those that get a share. */
    _Alignas(CACHE_LINE) _Atomic bool is_asleep;
    Monitor monitor;
    int64_t wake_ups; /* Under the monitor's lock. */
    Thread thread;
} Share;

struct Threads {
    PyObject_HEAD
    Share *shares; /* The caller's is the first. */
    void *memory;  /* They lie in this, from its first whole cache line on. */
    int count, started;
    int64_t owner;
    _Atomic bool closing; /* Idle threads keep reading this, so no run writes near it. */
    char after_closing[CACHE_LINE];
    Job job;
    void *context;
    int64_t rows, chunk;
    _Atomic int sharers;
    char before_unfinished[CACHE_LINE];
    _Atomic int64_t unfinished; /* Each thread lowers this once in a run. */
    char after_unfinished[CACHE_LINE];
};

static inline void wait_until(bool (*holds)(Share *), Share *own) {
    for (double until = monotonic() + AWAKE_SECONDS; monotonic() < until; yield_core())
        if (holds(own)) return;
    monitor_lock(&own->monitor);
    for (own->is_asleep = true; !holds(own);) monitor_wait(&own->monitor);
    own->is_asleep = false;
    monitor_unlock(&own->monitor);
}

static inline void wake(Share *share) {
    if (!share->is_asleep) return;
    monitor_lock(&share->monitor);
    share->wake_ups++;
    monitor_unlock(&share->monitor);
    monitor_notify(&share->monitor);
}

/* The threads form a tree. Whoever claims the first chunk of a share wakes those below it. */
static inline void wake_next(Threads *self, int64_t index) {
    int64_t first = FAN_OUT * index + 1;
    for (int64_t next = first; next < Py_MIN(first + FAN_OUT, self->sharers); next++)
        if (self->shares[next].unclaimed > 0) wake(&self->shares[next]);
}

static inline bool is_finished(Share *own) { return own->threads->unfinished == 0; }

/* Returns whether this thread finished the run. */
static inline bool work(Threads *self, int64_t thread) {
    int64_t done = 0, left;
    for (int offset = 0, sharers = self->sharers; offset < sharers; offset++) {
        Share *share = &self->shares[(thread + offset) % sharers];
        for (; share->unclaimed > 0 && (left = share->unclaimed--) > 0; done++) {
            if (share->end - left == share->start) wake_next(self, share - self->shares);
            int64_t start = (share->end - left) * self->chunk;
            self->job(self->context, thread, start, Py_MIN(start + self->chunk, self->rows));
        }
    }
    return done && atomic_fetch_sub(&self->unfinished, done) == done;
}

static inline void share_out(Threads *self, Job job, void *context, int64_t rows, int64_t chunk) {
    if (rows <= chunk || self->count == 1) {
        job(context, 0, 0, rows);
        return;
    }
    int64_t chunks = (rows + chunk - 1) / chunk, sharers = Py_MIN(self->count, chunks);
    self->job = job, self->context = context, self->rows = rows, self->chunk = chunk;
    self->unfinished = chunks;
    self->sharers = (int)sharers;
    for (int64_t index = sharers; index--;) { /* So a share is set after those below it. */
        Share *share = &self->shares[index];
        share->start = chunks * index / sharers, share->end = chunks * (index + 1) / sharers;
        share->unclaimed = share->end - share->start;
    }
    if (!work(self, 0)) wait_until(is_finished, self->shares);
}

#endif
