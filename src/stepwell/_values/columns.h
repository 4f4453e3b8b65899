/* Rows of plain arrays, which are copied without NumPy's indexing. Between two steps of many envs
 * that code is in no cache, and costs several microseconds an array. */
#include "stepwell/_transport/native.h"

/* The object as an array whose rows are plain bytes, one after the other, or else NULL. */
static inline PyArrayObject *plain_array(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    bool is_plain = PyArray_CheckExact(object) && PyArray_NDIM(array) &&
                    PyArray_ISCARRAY_RO(array) && PyArray_ISNUMBER(array);
    return is_plain ? array : NULL;
}

/* The bytes that one index on each of the first `axes` axes selects. */
static inline npy_intp bytes_within(PyArrayObject *array, int axes) {
    npy_intp size = PyArray_ITEMSIZE(array);
    for (int axis = axes; axis < PyArray_NDIM(array); axis++) size *= PyArray_DIM(array, axis);
    return size;
}

typedef struct {
    const int64_t *at; /* NULL if the object was no vector of int64 that are 0 or more. */
    npy_intp count;
    int64_t end; /* One more than the largest. */
} Positions;

static inline Positions positions_of(PyObject *object) {
    PyArrayObject *array = plain_array(object);
    if (!array || PyArray_NDIM(array) != 1 || !PyArray_ISSIGNED(array) ||
        PyArray_ITEMSIZE(array) != sizeof(int64_t))
        return (Positions){0};
    Positions positions = {PyArray_DATA(array), PyArray_DIM(array, 0), 0};
    for (npy_intp i = 0; i < positions.count; i++) {
        if (positions.at[i] < 0 || positions.at[i] == INT64_MAX) return (Positions){0};
        positions.end = Py_MAX(positions.end, positions.at[i] + 1);
    }
    return positions;
}

/* Whether the object is a plain array that has all these rows. */
static inline bool has_rows(PyObject *object, Positions rows) {
    return rows.at && plain_array(object) && rows.end <= PyArray_DIM((PyArrayObject *)object, 0);
}

/* A new array of some rows, which `has_rows` has found. */
static inline PyObject *take_rows(PyObject *object, Positions rows) {
    PyArrayObject *array = (PyArrayObject *)object;
    npy_intp shape[NPY_MAXDIMS], size = bytes_within(array, 1);
    memcpy(shape, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof *shape);
    shape[0] = rows.count;
    Py_INCREF(PyArray_DESCR(array));
    PyObject *taken = PyArray_SimpleNewFromDescr(PyArray_NDIM(array), shape, PyArray_DESCR(array));
    for (npy_intp i = 0, run = 1; taken && i < rows.count; i += run, run = 1) {
        while (i + run < rows.count && rows.at[i + run] == rows.at[i] + run) run++;
        memcpy(PyArray_BYTES((PyArrayObject *)taken) + i * size,
               PyArray_BYTES(array) + rows.at[i] * size, run * size);
    }
    return taken;
}

/* Whether `column` needs no cast to be written into `array`, and has, from its axis `first` on,
 * the shape that `array` has from its axis `axes` on. */
static inline bool fits(PyArrayObject *array, int axes, PyArrayObject *column, int first) {
    int rest = PyArray_NDIM(array) - axes;
    return PyArray_ISWRITEABLE(array) && PyArray_TYPE(array) == PyArray_TYPE(column) && rest >= 0 &&
           PyArray_NDIM(column) - first == rest &&
           !memcmp(PyArray_DIMS(array) + axes, PyArray_DIMS(column) + first,
                   rest * sizeof(npy_intp));
}
