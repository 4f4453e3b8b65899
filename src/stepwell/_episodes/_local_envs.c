/* The usual `send` and `recv` of local_envs.py, which is the general path and gets all else.
 *
 * `ids` are the envs' own numbers, and `numbers[id]` is an env's row on the board. These functions
 * keep no array, so the board's memory can be unmapped whoever still holds a `LocalEnvs`.
 */
#include "stepwell/_values/columns.h"

#define DATA(type, array) ((type *)PyArray_DATA((PyArrayObject *)(array)))

static bool has_type(PyObject *array, int type) {
    return PyArray_EquivTypenums(PyArray_TYPE((PyArrayObject *)array), type);
}

/* As `LeafCheck.column`, where one pair of bounds holds for all whole numbers. */
static bool are_legal(PyObject *actions, PyObject *bounds) {
    npy_intp size = PyArray_SIZE((PyArrayObject *)actions);
    bool legal = true;
    if (has_type(actions, NPY_FLOAT)) {
        for (npy_intp i = 0; i < size; i++) legal &= !isnan(DATA(float, actions)[i]);
    } else if (has_type(actions, NPY_DOUBLE)) {
        for (npy_intp i = 0; i < size; i++) legal &= !isnan(DATA(double, actions)[i]);
    } else {
        if (!has_type(actions, NPY_INT64) || !plain_array(bounds) || !has_type(bounds, NPY_INT64) ||
            PyArray_SIZE((PyArrayObject *)bounds) != 2)
            return false;
        const int64_t *pair = DATA(int64_t, bounds), *values = DATA(int64_t, actions);
        for (npy_intp i = 0; i < size; i++) legal &= pair[0] <= values[i] && values[i] <= pair[1];
    }
    return legal;
}

/* put_actions(actions, column, ids, numbers, bounds) returns whether it has written them. */
static PyObject *put_actions(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return PyErr_Format(PyExc_TypeError, "put_actions() needs 5 arguments");
    PyArrayObject *actions = plain_array(args[0]), *column = plain_array(args[1]);
    Positions ids = positions_of(args[2]), numbers = positions_of(args[3]);
    if (!actions || !has_rows(args[1], numbers) || !has_rows(args[3], ids) ||
        !fits(column, 1, actions, 1) || PyArray_DIM(actions, 0) != ids.count ||
        !are_legal(args[0], args[4]))
        Py_RETURN_FALSE;
    npy_intp size = bytes_within(column, 1);
    for (npy_intp i = 0; i < ids.count; i++)
        memcpy(PyArray_BYTES(column) + numbers.at[ids.at[i]] * size,
               PyArray_BYTES(actions) + i * size, size);
    Py_RETURN_TRUE;
}

/* The arrays that `take` gets: some with a row for each id, and then columns of the board. */
enum { NUMBERS, NAMES, RETURNS, LENGTHS, EPISODES };
enum { REWARDS = EPISODES + 1, TERMINATED, TRUNCATED, INFO_SIZES, INFO_DATA, ARRAYS };
static const int TYPES[ARRAYS] = {NPY_INT64,  NPY_INT64, NPY_DOUBLE, NPY_INT64, NPY_INT64,
                                  NPY_DOUBLE, NPY_BOOL,  NPY_BOOL,   NPY_INT32, NPY_UINT8};

typedef struct {
    Positions ids, rows;
    const npy_bool *was_reset; /* NULL if none was. */
    PyObject *const *arrays;
    npy_intp info_width;
} Taking;

static bool is_usual(Taking *taking, PyObject *leaves) {
    PyObject *const *arrays = taking->arrays;
    for (int k = 0; k < ARRAYS; k++)
        if (!has_rows(arrays[k], k < REWARDS ? taking->ids : taking->rows) ||
            !has_type(arrays[k], TYPES[k]))
            return false;
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(leaves); k++)
        if (!has_rows(PyList_GET_ITEM(leaves, k), taking->rows)) return false;
    for (npy_intp i = 0; i < taking->rows.count; i++) {
        int32_t size = DATA(int32_t, arrays[INFO_SIZES])[taking->rows.at[i]];
        if (size < 0) return false; /* It came as a message. */
        taking->info_width = Py_MAX(taking->info_width, size);
    }
    return taking->info_width <= bytes_within((PyArrayObject *)arrays[INFO_DATA], 1) &&
           fits((PyArrayObject *)arrays[RETURNS], 1, (PyArrayObject *)arrays[REWARDS], 1);
}

/* As `BlobColumn.read`: the ids, sizes and data of a `Blobs`, or None. */
static PyObject *take_infos(const Taking *taking) {
    if (!taking->info_width) Py_RETURN_NONE;
    PyArrayObject *from = (PyArrayObject *)taking->arrays[INFO_DATA];
    npy_intp shape[] = {taking->rows.count, taking->info_width}, slot = bytes_within(from, 1);
    PyObject *data = PyArray_SimpleNew(2, shape, NPY_UINT8);
    PyObject *names = data ? take_rows(taking->arrays[NAMES], taking->ids) : NULL;
    PyObject *sizes = names ? take_rows(taking->arrays[INFO_SIZES], taking->rows) : NULL;
    for (npy_intp i = 0; sizes && i < shape[0]; i++)
        memcpy(DATA(char, data) + i * shape[1], DATA(char, from) + taking->rows.at[i] * slot,
               shape[1]);
    return Py_BuildValue("NNN", names, sizes, data);
}

/* As `results_of`, in the order of its `Results`. The envs' totals are brought up to date. */
static PyObject *take_results(Taking *taking) {
    PyObject *const *arrays = taking->arrays;
    npy_intp count = taking->ids.count;
    PyObject *rewards = take_rows(arrays[REWARDS], taking->rows), *flags[5], *latest = rewards;
    for (int k = 0; k < 5; k++)
        latest = flags[k] = latest ? PyArray_SimpleNew(1, &count, NPY_BOOL) : NULL;
    npy_intp objectives = bytes_within((PyArrayObject *)arrays[REWARDS], 1) / sizeof(double);
    for (npy_intp i = 0; latest && i < count; i++) {
        int64_t id = taking->ids.at[i], row = taking->rows.at[i];
        bool stepped = !taking->was_reset || !taking->was_reset[i];
        bool terminated = stepped && DATA(npy_bool, arrays[TERMINATED])[row];
        bool truncated = stepped && DATA(npy_bool, arrays[TRUNCATED])[row];
        bool values[] = {terminated, truncated, terminated || truncated, !stepped, false};
        for (int k = 0; k < 5; k++) DATA(npy_bool, flags[k])[i] = values[k];
        double *reward = DATA(double, rewards) + i * objectives;
        double *total = DATA(double, arrays[RETURNS]) + id * objectives;
        for (npy_intp k = 0; k < objectives; k++)
            total[k] = stepped ? total[k] + reward[k] : (reward[k] = 0.0);
        int64_t *length = DATA(int64_t, arrays[LENGTHS]) + id;
        *length = stepped ? *length + 1 : 0;
        DATA(int64_t, arrays[EPISODES])[id] += terminated || truncated;
    }
    PyObject *returns = latest ? take_rows(arrays[RETURNS], taking->ids) : NULL;
    PyObject *lengths = returns ? take_rows(arrays[LENGTHS], taking->ids) : NULL;
    return Py_BuildValue("NNNNNNNN", rewards, flags[0], flags[1], flags[2], flags[3], flags[4],
                         returns, lengths);
}

static PyObject *take_all(Taking *taking, PyObject *given_leaves) {
    PyObject *leaves = PySequence_List(given_leaves);
    if (leaves && !is_usual(taking, leaves)) return Py_DECREF(leaves), Py_NewRef(Py_None);
    for (Py_ssize_t k = 0; leaves && k < PyList_GET_SIZE(leaves); k++) {
        PyObject *taken = take_rows(PyList_GET_ITEM(leaves, k), taking->rows);
        if (!taken || PyList_SetItem(leaves, k, taken)) Py_CLEAR(leaves);
    }
    PyObject *infos = leaves ? take_infos(taking) : NULL;
    return Py_BuildValue("NNN", leaves, infos, infos ? take_results(taking) : NULL);
}

/* take(ids, was_reset, leaves, *arrays) returns the leaves, infos and results of these envs. If it
 * returns None, it has changed nothing. */
static PyObject *take(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3 + ARRAYS) return PyErr_Format(PyExc_TypeError, "take() needs 13 arguments");
    Taking taking = {.ids = positions_of(args[0]), .arrays = args + 3};
    if (!has_rows(taking.arrays[NUMBERS], taking.ids)) Py_RETURN_NONE;
    if (args[1] != Py_None) {
        PyArrayObject *mask = plain_array(args[1]);
        if (!mask || !PyArray_ISBOOL(mask) || PyArray_SIZE(mask) != taking.ids.count)
            Py_RETURN_NONE;
        taking.was_reset = PyArray_DATA(mask);
    }
    PyObject *rows = take_rows(taking.arrays[NUMBERS], taking.ids);
    if (!rows) return NULL;
    taking.rows = positions_of(rows);
    PyObject *taken = take_all(&taking, args[2]);
    Py_DECREF(rows);
    return taken;
}

static PyMethodDef functions[] = {
    {"put_actions", (PyCFunction)(void (*)(void))put_actions, METH_FASTCALL, NULL},
    {"take", (PyCFunction)(void (*)(void))take, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_local_envs", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__local_envs(void) { return make_module(&module, NULL); }
