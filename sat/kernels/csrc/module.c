/* The Python module sat.kernels._native. It checks tensors, and hands their memory to the kernels.
 *
 * A function returns None for tensors that it does not take, whether for their device, type, strides or shapes. The
 * caller then has torch do the work, or raise its own error.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "tensors.h"

/* What `start` and `choose` were given. */
Parallel parallel;
const InstructionSet *chosen_set;

/* Do `set_factors` for tensors. Those of the scales and offsets may be None. */
static bool read_factors(Matmul *job, Array *x, PyObject *x_tensor, PyObject *weight_tensor, PyObject *scales_tensor,
                         PyObject *offsets_tensor) {
    Array weight, scales, offsets;
    const bool has_scales = scales_tensor != Py_None, has_offsets = offsets_tensor != Py_None;
    return read_array(x_tensor, x) && read_array(weight_tensor, &weight) &&
           (!has_scales || read_array(scales_tensor, &scales)) &&
           (!has_offsets || read_array(offsets_tensor, &offsets)) &&
           set_factors(job, x, &weight, has_scales ? &scales : NULL, has_offsets ? &offsets : NULL);
}

/* Run a job that lacks only its result, and return that. */
static PyObject *multiply(Matmul *job, PyObject *x_tensor, const Array *x, int threads) {
    Array result;
    PyObject *result_tensor = new_result(x_tensor, x, job->outputs, &result);
    if (!result_tensor) return decline();
    job->result = result.data;
    const InstructionSet *set = chosen_set;
    PyThreadState *state = PyEval_SaveThread();
    const bool had_memory = run_matmul(job, set, parallel, threads > 1 ? (unsigned)threads : 1);
    PyEval_RestoreThread(state);
    if (had_memory) return result_tensor;
    Py_DECREF(result_tensor);
    return PyErr_NoMemory();
}

static PyObject *linear(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *weight, *scales, *offsets, *bias;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOOOi", &x_tensor, &weight, &scales, &offsets, &bias, &threads)) return NULL;
    Array x;
    Group all = {0};
    Matmul job = {.matrices = 1, .groups = &all, .group_count = 1};
    if (!read_factors(&job, &x, x_tensor, weight, scales, offsets)) return decline();
    if (bias != Py_None && !(job.bias = read_values(bias, x.type, job.outputs, job.outputs))) return decline();
    all.rows = x.rows;
    return multiply(&job, x_tensor, &x, threads);
}

/* Find the runs of equal numbers in `matrices`, and return how many there are, or 0 if a number is out of range. */
static size_t find_groups(const int64_t *matrices, size_t rows, size_t matrix_count, Group *groups) {
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        const int64_t matrix = matrices[row];
        if (matrix < 0 || (size_t)matrix >= matrix_count) return 0;
        if (count == 0 || groups[count - 1].matrix != (size_t)matrix) groups[count++] = (Group){row, 0, (size_t)matrix};
        groups[count - 1].rows++;
    }
    return count;
}

static PyObject *indexed_linear(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *weight, *scales, *offsets, *indices;
    Py_ssize_t count;
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOOnOi", &x_tensor, &weight, &scales, &offsets, &count, &indices, &threads)) {
        return NULL;
    }
    Array x;
    Matmul job = {.matrices = (size_t)count};
    if (count < 1 || !read_factors(&job, &x, x_tensor, weight, scales, offsets)) return decline();
    const int64_t *matrices = read_values(indices, INT64, x.rows, x.rows);
    if (!matrices) return decline();
    Group *groups = PyMem_Malloc(x.rows * sizeof(Group));
    if (!groups) return PyErr_NoMemory();
    job.groups = groups;
    job.group_count = find_groups(matrices, x.rows, job.matrices, groups);
    PyObject *result = job.group_count ? multiply(&job, x_tensor, &x, threads) : decline();
    PyMem_Free(groups);
    return result;
}

static PyObject *norm(PyObject *module, PyObject *arguments) {
    PyObject *x_tensor, *gain_tensor, *bias_tensor;
    float eps, offset;
    int centers, rounds_twice;
    if (!PyArg_ParseTuple(arguments, "OOOffpp", &x_tensor, &gain_tensor, &bias_tensor, &eps, &offset, &centers,
                          &rounds_twice)) {
        return NULL;
    }
    Array x, result;
    if (!read_array(x_tensor, &x) || !is_float(x.type)) return decline();
    const void *gain = read_values(gain_tensor, x.type, x.columns, x.columns), *bias = NULL;
    if (!gain || (bias_tensor != Py_None && !(bias = read_values(bias_tensor, x.type, x.columns, x.columns)))) {
        return decline();
    }
    PyObject *result_tensor = new_result(x_tensor, &x, x.columns, &result);
    if (!result_tensor) return decline();
    run_norm(&(Norm){x.type, x.rows, x.columns, x.data, gain, bias, result.data, eps, offset, centers, rounds_twice});
    return result_tensor;
}

/* Describe the first tensor of a job on heads, whose type the others must have, or return false if it has no floats. */
static bool read_first_heads(PyObject *tensor, Type *type, Heads *heads) {
    Array array;
    if (!read_type(tensor, &array) || !is_float(array.type)) return false;
    *type = array.type;
    return read_heads(tensor, *type, heads);
}

static PyObject *rotate(PyObject *module, PyObject *arguments) {
    PyObject *query, *key, *positions_tensor, *frequencies_tensor;
    Rotation job;
    int interleaved;
    if (!PyArg_ParseTuple(arguments, "OOOOfp", &query, &key, &positions_tensor, &frequencies_tensor, &job.gain,
                          &interleaved)) {
        return NULL;
    }
    Heads *q = &job.inputs[0], *k = &job.inputs[1];
    Array positions, frequencies;
    if (!read_first_heads(query, &job.type, q) || !read_heads(key, job.type, k) ||
        !read_array(positions_tensor, &positions) || !read_array(frequencies_tensor, &frequencies)) {
        return decline();
    }
    job.interleaved = interleaved;
    job.positions = positions.data;
    job.position_stride = positions.rows == 1 ? 0 : q->length;
    job.frequencies = frequencies.data;
    job.pairs = frequencies.columns;
    if (!fits_rotation(&job, &positions, &frequencies)) return decline();
    PyObject *new_query = new_heads(query, job.type, q, q->size, &job.results[0]);
    PyObject *new_key = new_query ? new_heads(key, job.type, k, k->size, &job.results[1]) : NULL;
    if (!new_key) {
        Py_XDECREF(new_query);
        return decline();
    }
    run_rotation(&job);
    return Py_BuildValue("NN", new_query, new_key);
}

static PyObject *attend(PyObject *module, PyObject *arguments) {
    PyObject *query, *key, *value, *mask_tensor;
    Attention job = {0};
    int threads;
    if (!PyArg_ParseTuple(arguments, "OOOOfi", &query, &key, &value, &mask_tensor, &job.scale, &threads)) return NULL;
    Heads mask;
    const bool has_mask = mask_tensor != Py_None;
    if (!read_first_heads(query, &job.type, &job.query) || !read_heads(key, job.type, &job.key) ||
        !read_heads(value, job.type, &job.value) || (has_mask && !read_heads(mask_tensor, INT4, &mask)) ||
        !set_attention(&job, has_mask ? &mask : NULL)) {
        return decline();
    }
    PyObject *result = new_heads(query, job.type, &job.query, job.value.size, &job.result);
    if (!result) return decline();
    const InstructionSet *set = chosen_set;
    PyThreadState *state = PyEval_SaveThread();
    run_attention(&job, set, parallel, threads > 1 ? (unsigned)threads : 1);
    PyEval_RestoreThread(state);
    return result;
}

static PyObject *copy_heads(PyObject *module, PyObject *arguments) {
    PyObject *buffer_tensor, *x_tensor;
    Py_ssize_t position;
    if (!PyArg_ParseTuple(arguments, "OOn", &buffer_tensor, &x_tensor, &position)) return NULL;
    Type type;
    Heads buffer, x;
    if (!read_first_heads(buffer_tensor, &type, &buffer) || !read_heads(x_tensor, type, &x)) return decline();
    const bool fits = x.batch == buffer.batch && x.heads == buffer.heads && x.size == buffer.size && x.length == 1;
    if (!fits || position < 0 || (size_t)position >= buffer.length) return decline();
    for (size_t row = 0; row < x.batch; row++) {
        for (size_t head = 0; head < x.heads; head++) {
            const void *vector = vector_at(&x, type, row, head, 0);
            memmove(vector_at(&buffer, type, row, head, (size_t)position), vector, x.size * size_of(type));
        }
    }
    Py_RETURN_TRUE;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    const size_t count = find_instruction_sets(sets);
    PyObject *names = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(sets[i]->name);
        if (!name || PyList_SetItem(names, (Py_ssize_t)i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *choose(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    for (size_t i = find_instruction_sets(sets); i-- > 0;) {
        if (strcmp(name, sets[i]->name) == 0) {
            chosen_set = sets[i];
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "This CPU has no instruction set called %s.", name);
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    PyObject *tensor, *parameter, *types;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OOOK", &tensor, &parameter, &types, &address)) return NULL;
    for (Py_ssize_t i = 0; i < TYPES; i++) {
        if (!(dtypes[i] = PySequence_GetItem(types, i))) return NULL;
    }
    const InstructionSet *sets[MAX_INSTRUCTION_SETS];
    find_instruction_sets(sets);
    chosen_set = sets[0];
    parallel = (Parallel)(uintptr_t)address;
    tensor_class = Py_NewRef(tensor);
    parameter_class = Py_NewRef(parameter);
    Py_RETURN_NONE;
}

static PyObject *register_with_torch(PyObject *module, PyObject *arguments) {
    unsigned long long library, float_rows, quantized_rows;
    if (!PyArg_ParseTuple(arguments, "KKK", &library, &float_rows, &quantized_rows)) return NULL;
    return PyBool_FromLong(register_operators((void *)(uintptr_t)library, float_rows, quantized_rows));
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(Tensor, Parameter, the dtype of each Type, address of GOMP_parallel). Until then no tensor is taken."},
    {"register_operators", register_with_torch, METH_VARARGS,
     "register_operators(dlopen's handle of torch, most rows for floats, most rows for codes). False if it cannot."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The names of this CPU's instruction sets, the best first."},
    {"choose", choose, METH_VARARGS, "choose(name) uses that instruction set in place of the best."},
    {"linear", linear, METH_VARARGS, "linear(x, weight, scales, offsets, bias, threads)"},
    {"indexed_linear", indexed_linear, METH_VARARGS,
     "indexed_linear(x, weight, scales, offsets, count, each row's matrix, threads)"},
    {"norm", norm, METH_VARARGS, "norm(x, gain, bias, eps, offset, centers, rounds_twice)"},
    {"copy_heads", copy_heads, METH_VARARGS, "copy_heads(buffer, x, position). True, or None."},
    {"rotate", rotate, METH_VARARGS, "rotate(query, key, positions, frequencies, gain, interleaved)"},
    {"attend", attend, METH_VARARGS, "attend(query, key, value, mask as uint8 or None, scale, threads)"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    return make_names() ? PyModule_Create(&definition) : NULL;
}
