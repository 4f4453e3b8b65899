/* `take`: copy the ready rows out, make their `Batch`, and only then enter that in the ledger.
 * So an exception from a signal handler leaves the rows for the next call. */
#include "arrays.h"

typedef struct {
    int64_t row, id, ticket;
    Py_ssize_t position; /* In the rows of the wait. */
} Pick;

/* Some rows of a frame. */
typedef struct {
    PyObject *leaves, *ids, *info_sizes, *info_data;
} Copied;

enum { IDS, REWARDS, TERMINATED, TRUNCATED, DONE, FIRST, INTERRUPTED, RETURNS, LENGTHS, FIELDS };

typedef struct {
    Pick *picks, *ended; /* The second are those whose env ended and was reset. */
    Py_ssize_t count, ended_count;
    int64_t owner, ticket; /* There are no picks, and a ticket, for one step of the whole pool. */
    int64_t news;
    Py_ssize_t backlog_start; /* The place there of its first pick, or -1. */
    bool minds_replacements;
    PyObject *fields[FIELDS], *ended_positions;
    Copied now, final;
} Taking;

static int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The value that sorting would put at `place`. It reorders the values, by Hoare's selection. */
static double select_value(double *values, Py_ssize_t count, Py_ssize_t place) {
    for (Py_ssize_t low = 0, high = count - 1; low < high;) {
        double pivot = values[place];
        Py_ssize_t left = low, right = high;
        while (left <= right) {
            while (values[left] < pivot) left++;
            while (pivot < values[right]) right--;
            if (left > right) break;
            double other = values[left];
            values[left++] = values[right], values[right--] = other;
        }
        if (right < place) low = left;
        if (place < left) high = right;
    }
    return values[place];
}

/* Move the `most` oldest to the front, in order, and count them. `times` is room for all times. */
static Py_ssize_t keep_oldest(const HotPath *self, Pick *picks, Py_ssize_t count, Py_ssize_t most,
                              double *times) {
    const double *answered_at = self->board.answered_at;
    for (Py_ssize_t i = 0; i < count; i++) times[i] = answered_at[picks[i].row];
    double latest = select_value(times, count, most - 1);
    Py_ssize_t ties = 0, kept = 0;
    for (Py_ssize_t i = 0; i < most; i++) ties += times[i] == latest;
    for (Py_ssize_t i = 0; i < count && kept < most; i++) {
        double time = answered_at[picks[i].row];
        if (time < latest || (time == latest && ties-- > 0)) picks[kept++] = picks[i];
    }
    return kept;
}

static bool has_all_stepped(HotPath *self, int64_t owner, Rows rows) {
    return self->board.rewards.row_bytes == 8 && is_all_ready(self, rows, owner) &&
           self->ops[0] <= STEP && all_alike(self->ops, sizeof *self->ops, rows.count) &&
           all_equal(self->tickets, self->tickets[0], rows.count);
}

static inline int64_t picked(const Pick *picks, Py_ssize_t i) {
    return picks ? picks[i].row : i;
}

static Verdict pick_rows(HotPath *self, Taking *taking, Rows rows, Py_ssize_t most) {
    PyObject *odd_rows[] = {self->errors, self->strikes, self->cut, self->options};
    Pick *picks = taking->picks;
    Py_ssize_t count = 0, odd_count = 0;
    taking->backlog_start = -1;
    for (size_t k = 0; k < Py_ARRAY_LENGTH(odd_rows); k++)
        odd_count += PyObject_Length(odd_rows[k]);
    if (!odd_count && most >= rows.count && has_all_stepped(self, taking->owner, rows)) {
        taking->picks = NULL, taking->count = rows.count, taking->ticket = self->tickets[0];
        return USUAL;
    }
    int64_t *positions = (int64_t *)taking->ended; /* That room is free as yet. */
    taking->backlog_start = find_in_backlog(self, rows, taking->owner, most, positions);
    bool has_backlog = taking->backlog_start >= 0;
    if (has_backlog) qsort(positions, most, sizeof *positions, ascending);
    for (Py_ssize_t k = 0; k < (has_backlog ? most : rows.count); k++) {
        if (!has_backlog) k = skip_idle(self, rows, k);
        int64_t i = has_backlog ? positions[k] : k, row = rows.numbers[i];
        if (is_ready(self, row, taking->owner))
            picks[count++] = (Pick){row, rows.ids[i], self->tickets[row], i};
    }
    for (size_t k = 0; k < Py_ARRAY_LENGTH(odd_rows); k++)
        for (Py_ssize_t i = PyObject_Length(odd_rows[k]) ? 0 : count; i < count; i++)
            if (is_among(odd_rows[k], picks[i].row)) return ODD;
    if (count > most) {
        /* The general path makes the backlog. */
        if (count - most >= Py_MAX(self->shortest_backlog, self->calls_per_backlog * most))
            return ODD;
        count = most ? keep_oldest(self, picks, count, most, (double *)taking->ended) : 0;
    }
    taking->count = count;
    return USUAL;
}

/* A new array of the picked rows. With a `width`, only so many bytes of each. */
static PyObject *gather(HotPath *self, const Column *column, const Pick *picks, Py_ssize_t count,
                        npy_intp width) {
    npy_intp shape[NPY_MAXDIMS], size = width ? width : column->row_bytes;
    int axes = PyArray_NDIM(column->array);
    memcpy(shape, PyArray_DIMS(column->array), axes * sizeof(npy_intp));
    shape[0] = count;
    if (width) shape[1] = width;
    Py_INCREF(PyArray_DESCR(column->array));
    PyObject *array = new_array(self, axes, shape, PyArray_DESCR(column->array));
    for (Py_ssize_t i = 0, run = 1; array && i < count; i += run, run = 1) {
        if (!width && !picks) run = count;
        while (!width && i + run < count && picks[i + run].row == picks[i].row + run) run++;
        memcpy(DATA(char, array) + i * size, row_of(column, picked(picks, i)), run * size);
    }
    return array;
}

static Verdict copy_frame(HotPath *self, const Frame *frame, const Pick *picks, const int64_t *ids,
                          Py_ssize_t count, Copied *copied) {
    int32_t width = 0, least = 0;
    const int32_t *sizes = frame->info_sizes;
    bool are_alike = !picks && all_alike(sizes, sizeof *sizes, count);
    for (Py_ssize_t i = 0; i < (are_alike ? 1 : count); i++) {
        int32_t size = sizes[picked(picks, i)];
        width = Py_MAX(width, size), least = Py_MIN(least, size);
    }
    if (least < 0 || width > frame->info_data.row_bytes) return ODD; /* It came as a message. */
    for (Py_ssize_t leaf = 0; leaf < frame->leaves.count; leaf++) {
        PyObject *array = gather(self, &frame->leaves.at[leaf], picks, count, 0);
        if (!array) return ERROR;
        PyList_SetItem(copied->leaves, leaf, array);
    }
    if (!width) return USUAL;
    if (!(copied->info_data = gather(self, &frame->info_data, picks, count, width)) ||
        !(copied->info_sizes = vector(count, NPY_INT32)) ||
        !(copied->ids = vector(count, NPY_INT64)))
        return ERROR;
    for (Py_ssize_t i = 0; i < count; i++) {
        DATA(int32_t, copied->info_sizes)[i] = Py_MIN(sizes[picked(picks, i)], width);
        DATA(int64_t, copied->ids)[i] = picks ? picks[i].id : ids[i];
    }
    return USUAL;
}

/* The rest of `work_out_results`, for a step of the whole pool. */
static Verdict work_out_columns(HotPath *self, Taking *taking, const int64_t *ids) {
    PyObject **fields = taking->fields;
    const Py_ssize_t count = Py_MAX(taking->count, 0); /* As the compiler cannot tell. */
    const bool autoreset = self->ops[0] == STEP_WITH_AUTORESET;
    const npy_bool *terminated =
        memcpy(DATA(npy_bool, fields[TERMINATED]), self->board.terminated, count);
    const npy_bool *truncated = memcpy(DATA(npy_bool, fields[TRUNCATED]), self->board.truncated, count);
    npy_bool *done = DATA(npy_bool, fields[DONE]), *first = DATA(npy_bool, fields[FIRST]);
    for (Py_ssize_t i = 0; i < count; i++) done[i] = terminated[i] | truncated[i];
    for (Py_ssize_t i = 0; i < count; i++) first[i] = done[i] & autoreset;
    memset(DATA(npy_bool, fields[INTERRUPTED]), false, count);
    memcpy(DATA(int64_t, fields[IDS]), ids, count * sizeof *ids);
    int64_t *lengths = DATA(int64_t, fields[LENGTHS]);
    const int64_t *before = self->lengths;
    for (Py_ssize_t i = 0; i < count; i++) lengths[i] = before[i] + 1;
    double *rewards = DATA(double, fields[REWARDS]), *returns = DATA(double, fields[RETURNS]);
    double nans = 0;
    for (Py_ssize_t i = 0; i < count; i++) returns[i] += rewards[i];
    for (Py_ssize_t i = 0; i < count; i++) nans = isnan(rewards[i]) ? 1 : nans;
    for (npy_bool *at = first; (at = memchr(at, true, first + count - at)); at++)
        taking->ended[taking->ended_count++] =
            (Pick){at - first, ids[at - first], .position = at - first};
    return nans ? ODD : USUAL;
}

/* As `Ledger.results`. */
static Verdict work_out_results(HotPath *self, Taking *taking, const int64_t *ids) {
    PyObject **fields = taking->fields;
    for (int field = 0; field < FIELDS; field++) {
        const Column *column = field == REWARDS   ? &self->board.rewards
                               : field == RETURNS ? &self->returns
                                                  : NULL;
        int type = field == IDS || field == LENGTHS ? NPY_INT64 : NPY_BOOL;
        fields[field] = column ? gather(self, column, taking->picks, taking->count, 0)
                               : new_array(self, 1, &taking->count, PyArray_DescrFromType(type));
        if (!fields[field]) return ERROR;
    }
    if (!taking->picks) return work_out_columns(self, taking, ids);
    Py_ssize_t objectives = self->board.rewards.row_bytes / 8;
    for (Py_ssize_t i = 0; i < taking->count; i++) {
        const Pick *pick = &taking->picks[i];
        int8_t op = self->ops[pick->row];
        bool stepped = op != RESET;
        bool terminated = stepped && self->board.terminated[pick->row],
             truncated = stepped && self->board.truncated[pick->row];
        bool done = terminated || truncated, renewed = done && op == STEP_WITH_AUTORESET;
        DATA(int64_t, fields[IDS])[i] = pick->id;
        DATA(npy_bool, fields[TERMINATED])[i] = terminated;
        DATA(npy_bool, fields[TRUNCATED])[i] = truncated;
        DATA(npy_bool, fields[DONE])[i] = done;
        DATA(npy_bool, fields[FIRST])[i] = renewed || !stepped;
        DATA(npy_bool, fields[INTERRUPTED])[i] = false;
        DATA(int64_t, fields[LENGTHS])[i] = stepped ? self->lengths[pick->row] + 1 : 0;
        double *rewards = DATA(double, fields[REWARDS]), *returns = DATA(double, fields[RETURNS]);
        for (Py_ssize_t k = i * objectives; k < (i + 1) * objectives; k++) {
            if (stepped)
                returns[k] += rewards[k];
            else
                returns[k] = rewards[k] = 0.0;
            if (isnan(rewards[k])) return ODD;
        }
        if (renewed) {
            taking->ended[taking->ended_count] = *pick;
            taking->ended[taking->ended_count++].position = i;
        }
    }
    return USUAL;
}

static Verdict copy_out(HotPath *self, Taking *taking, Rows rows, Py_ssize_t most) {
    Verdict verdict;
    if ((verdict = pick_rows(self, taking, rows, most)) != USUAL ||
        (verdict = work_out_results(self, taking, rows.ids)) != USUAL ||
        (verdict = copy_frame(self, &self->board.now, taking->picks, rows.ids, taking->count, &taking->now)) !=
            USUAL ||
        !taking->ended_count)
        return verdict;
    if (!(taking->ended_positions = vector(taking->ended_count, NPY_INTP))) return ERROR;
    for (Py_ssize_t i = 0; i < taking->ended_count; i++)
        DATA(npy_intp, taking->ended_positions)[i] = taking->ended[i].position;
    return copy_frame(self, &self->board.final, taking->ended, NULL, taking->ended_count, &taking->final);
}

static PyObject *make_infos(HotPath *self, const Copied *copied, Py_ssize_t count) {
    if (!copied->info_data) return PyObject_CallFunction(self->Infos, "n", count);
    PyObject *blobs = PyObject_CallFunction(self->Blobs, "OOO{}", copied->ids, copied->info_sizes,
                                            copied->info_data);
    return blobs ? PyObject_CallFunction(self->Infos, "nN", count, blobs) : NULL;
}

static PyObject *make_batch(HotPath *self, const Taking *taking) {
    PyObject *finals = Py_NewRef(Py_None), *const *fields = taking->fields;
    if (taking->ended_count) {
        PyObject *infos = make_infos(self, &taking->final, taking->ended_count);
        Py_SETREF(finals, infos
                              ? PyObject_CallFunction(self->Finals, "OON", taking->ended_positions,
                                                      taking->final.leaves, infos)
                              : NULL);
    }
    PyObject *infos = finals ? make_infos(self, &taking->now, taking->count) : NULL;
    PyObject *args[4 + FIELDS] = {fields[IDS], self->layout, taking->now.leaves, infos, finals};
    memcpy(args + 5, fields + REWARDS, (FIELDS - REWARDS) * sizeof(PyObject *));
    PyObject *batch =
        infos ? PyObject_Vectorcall(self->Batch, args, Py_ARRAY_LENGTH(args), NULL) : NULL;
    Py_XDECREF(infos);
    Py_XDECREF(finals);
    return batch;
}

/* After the totals of a row that begins an episode have been entered. */
static void renew_totals(HotPath *self, int64_t row) {
    npy_intp size = self->returns.row_bytes;
    memcpy(row_of(&self->final_returns, row), row_of(&self->returns, row), size);
    memset(row_of(&self->returns, row), 0, size);
    self->final_lengths[row] = self->lengths[row];
    self->lengths[row] = 0;
}

/* As `enter_taken`, for a step of the whole pool. */
static bool enter_columns(HotPath *self, const Taking *taking) {
    const Py_ssize_t count = Py_MAX(taking->count, 0); /* As the compiler cannot tell. */
    if (!all_equal(self->tickets, taking->ticket, count) ||
        !all_equal(self->owners, taking->owner, count))
        return false;
    PyObject *const *fields = taking->fields;
    int64_t *steps = self->steps;
    memcpy(self->returns.data, DATA(double, fields[RETURNS]), count * sizeof(double));
    memcpy(self->lengths, DATA(int64_t, fields[LENGTHS]), count * sizeof(int64_t));
    memset(self->states, IDLE, count);
    fill(self->owners, 0, count);
    for (Py_ssize_t row = 0; row < count; row++) steps[row]++;
    const npy_bool *done = DATA(npy_bool, fields[DONE]);
    for (const npy_bool *at = done; (at = memchr(at, true, done + count - at)); at++) {
        Py_ssize_t row = at - done;
        self->episodes[row]++;
        if (DATA(npy_bool, fields[FIRST])[row])
            renew_totals(self, row);
        else
            self->states[row] = ENDED;
    }
    for (Py_ssize_t leaf = 0; leaf < self->last_good.count; leaf++) {
        const Column *kept = &self->last_good.at[leaf];
        memcpy(kept->data, self->board.now.leaves.at[leaf].data, count * kept->row_bytes);
    }
    return true;
}

/* As `Ledger.take`, unless another thread has replaced or taken one of the rows meanwhile. */
static bool enter_taken(HotPath *self, const Taking *taking) {
    const Pick *picks = taking->picks;
    if (!picks) return enter_columns(self, taking);
    for (Py_ssize_t i = 0; i < taking->count; i++)
        if (self->tickets[picks[i].row] != picks[i].ticket ||
            self->owners[picks[i].row] != taking->owner)
            return false;
    PyObject *const *fields = taking->fields;
    npy_intp size = self->returns.row_bytes;
    for (Py_ssize_t i = 0; i < taking->count; i++) {
        int64_t row = picks[i].row;
        bool done = DATA(npy_bool, fields[DONE])[i], first = DATA(npy_bool, fields[FIRST])[i];
        self->states[row] = done && !first ? ENDED : IDLE;
        self->owners[row] = 0;
        self->steps[row] += self->ops[row] != RESET;
        self->episodes[row] += done;
        self->lengths[row] = DATA(int64_t, fields[LENGTHS])[i];
        memcpy(row_of(&self->returns, row), DATA(char, fields[RETURNS]) + i * size, size);
        if (first) renew_totals(self, row);
        for (Py_ssize_t leaf = 0; leaf < self->last_good.count; leaf++) {
            const Column *kept = &self->last_good.at[leaf];
            memcpy(row_of(kept, row), row_of(&self->board.now.leaves.at[leaf], row), kept->row_bytes);
        }
    }
    return true;
}

/* Drop its entries before `start`, or all of it for -1. It is only a cache, so this needs no lock. */
static int trim_backlog(HotPath *self, Rows rows, Py_ssize_t start) {
    PyObject *backlog = get(rows.object, self->rows_backlog);
    if (backlog && backlog != Py_None) {
        Py_SETREF(backlog, start < 0 ? Py_NewRef(Py_None)
                                     : PySequence_GetSlice(backlog, start, PY_SSIZE_T_MAX));
        if (backlog) set(rows.object, self->rows_backlog, backlog);
    }
    Py_XDECREF(backlog);
    return PyErr_Occurred() ? -1 : 0;
}

static Verdict try_take(HotPath *self, Taking *taking, Rows rows, Py_ssize_t most,
                        PyObject **batch) {
    if (!(taking->ended = PyMem_New(Pick, 2 * rows.count + 1))) return PyErr_NoMemory(), ERROR;
    taking->picks = taking->ended + rows.count;
    /* Made now, since making a list can start the garbage collector, and so any Python code. */
    taking->now.leaves = list_of_none(self->board.now.leaves.count);
    taking->final.leaves = list_of_none(self->board.now.leaves.count);
    Verdict verdict = lock(self);
    if (verdict != USUAL) return verdict;
    bool has_news = taking->minds_replacements && taking->news != int_at(self->waiters, self->waiters_news);
    verdict = has_news ? ODD : copy_out(self, taking, rows, most);
    unlock(self);
    if (verdict != USUAL) return verdict;
    if (trim_backlog(self, rows, taking->backlog_start)) return ERROR;
    if (!(*batch = make_batch(self, taking)) || PyErr_CheckSignals()) return ERROR;
    if ((verdict = lock(self)) != USUAL) return verdict;
    verdict = enter_taken(self, taking) ? USUAL : ODD;
    unlock(self);
    return verdict;
}

static void free_copied(Copied *copied) {
    Py_XDECREF(copied->leaves);
    Py_XDECREF(copied->ids);
    Py_XDECREF(copied->info_sizes);
    Py_XDECREF(copied->info_data);
}

/* NULL with no error where the general path has to do it. */
static PyObject *take_rows(HotPath *self, Taking *taking, Rows rows, Py_ssize_t most) {
    PyObject *memory = self->board.has_pickled_obs ? NULL : hold_memory(self), *batch = NULL;
    if (memory && try_take(self, taking, rows, most, &batch) != USUAL) Py_CLEAR(batch);
    for (int field = 0; field < FIELDS; field++) Py_XDECREF(taking->fields[field]);
    Py_XDECREF(taking->ended_positions);
    free_copied(&taking->now);
    free_copied(&taking->final);
    PyMem_Free(taking->ended);
    Py_XDECREF(memory);
    return batch;
}

static PyObject *take(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    HotPath *self = (HotPath *)object;
    PyObject *given = count == 2 ? get(args[0], self->wait_rows) : NULL, *batch = NULL;
    Rows rows = read_rows(self, given);
    Py_ssize_t most = rows.ids ? PyLong_AsSsize_t(args[1]) : -1;
    if (most >= 0) {
        Taking taking = {.owner = int_at(args[0], self->wait_owner),
                         .news = int_at(args[0], self->wait_news),
                         .minds_replacements = is_at(args[0], self->wait_until, Py_None)};
        batch = take_rows(self, &taking, rows, most);
    }
    Py_XDECREF(given);
    if (batch || PyErr_Occurred()) return batch;
    return PyObject_Vectorcall(self->general_take, args, count, NULL);
}
