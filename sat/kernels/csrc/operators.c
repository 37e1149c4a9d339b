/* The kernels as implementations of torch operators, so that compiled code calls them without going through Python.
 *
 * sat/kernels/operators.py defines the operators. This file uses torch's stable C interface, whose functions it looks
 * up by name, and so needs no headers. An operator finds its arguments on a stack, owns them, and leaves its result
 * there. One that does not take its tensors hands the stack to the operator of the same name in `sat_torch`.
 */

#include <dlfcn.h>

#include "arrays.h"
#include "heads.h"

typedef void *Tensor;
typedef void Operator(uint64_t *stack, uint64_t arguments, uint64_t results);

/* Each of these that returns an int32_t returns 0 if it succeeds. */
static struct {
    int32_t (*get_dim)(Tensor, int64_t *);
    int32_t (*get_sizes)(Tensor, int64_t **);
    int32_t (*get_strides)(Tensor, int64_t **);
    int32_t (*get_dtype)(Tensor, int32_t *);
    int32_t (*get_data_ptr)(Tensor, void **);
    int32_t (*is_contiguous)(Tensor, bool *);
    int32_t (*empty_strided)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, Tensor *);
    int32_t (*delete_tensor_object)(Tensor);
    int32_t (*call_dispatcher)(const char *, const char *, uint64_t *);
    int32_t (*library_init_impl)(const char *, const char *, const char *, uint32_t, void **);
    int32_t (*library_impl)(void *, const char *, Operator *);
    int32_t (*get_num_threads)(uint32_t *);
    /* Throws a C++ exception unless the condition holds. */
    void (*check)(bool, const char *, const char *, uint32_t, const char *);
    int32_t cpu, boolean, dtypes[TYPES];
} torch;

static size_t max_float_rows, max_quantized_rows;

static Tensor tensor_at(const uint64_t *stack, size_t index) { return (Tensor)(uintptr_t)stack[index]; }

#define CHECK(condition, message) torch.check(condition, __func__, __FILE__, __LINE__, message)

/* Describe a tensor, whatever its strides. torch calls these operators only with dense CPU tensors. */
static bool read_strided(Tensor tensor, Array *array) {
    int64_t dimensions, *sizes;
    int32_t dtype;
    if (torch.get_dim(tensor, &dimensions) || torch.get_sizes(tensor, &sizes) || torch.get_dtype(tensor, &dtype) ||
        torch.get_data_ptr(tensor, &array->data)) {
        return false;
    }
    for (array->type = FLOAT32; array->type < TYPES; array->type++) {
        if (dtype == torch.dtypes[array->type]) return set_shape(array, sizes, dimensions) && is_aligned(array);
    }
    array->type = INT4; /* bools are read as bytes too */
    return dtype == torch.boolean && set_shape(array, sizes, dimensions) && is_aligned(array);
}

static bool is_boolean(Tensor tensor) {
    int32_t dtype;
    return !torch.get_dtype(tensor, &dtype) && dtype == torch.boolean;
}

/* Describe a tensor, or return false if it is no `Array`. */
static bool read_array(Tensor tensor, Array *array) {
    bool is_contiguous;
    return read_strided(tensor, array) && !is_boolean(tensor) && !torch.is_contiguous(tensor, &is_contiguous) &&
           is_contiguous;
}

/* Describe a tensor of `type` with four dimensions, or return false if it is no `Heads`. */
static bool read_heads(Tensor tensor, Type type, Heads *heads) {
    Array array;
    int64_t *strides;
    if (!read_strided(tensor, &array) || array.type != type || array.dimensions != 4) return false;
    if (torch.get_strides(tensor, &strides)) return false;
    *heads = (Heads){array.data, array.sizes[0], array.sizes[1], array.sizes[2], array.sizes[3]};
    for (size_t i = 0; i < 3; i++) heads->strides[i] = (size_t)strides[i];
    return strides[3] == 1 || heads->size == 1;
}

/* Return a contiguous tensor like `x` with another number of columns, and put its address into `data`. */
static Tensor new_result(const Array *x, size_t columns, void **data) {
    int64_t sizes[MAX_DIMENSIONS], strides[MAX_DIMENSIONS], stride = 1;
    for (size_t i = x->dimensions; i-- > 0;) {
        sizes[i] = (int64_t)(i == x->dimensions - 1 ? columns : x->sizes[i]);
        strides[i] = stride;
        stride *= sizes[i];
    }
    Tensor result = NULL;
    torch.empty_strided((int64_t)x->dimensions, sizes, strides, torch.dtypes[x->type], torch.cpu, 0, &result);
    if (result) torch.get_data_ptr(result, data);
    return result;
}

static unsigned threads(void) {
    uint32_t count = 1;
    torch.get_num_threads(&count);
    return count;
}

/* Replace the `tensors` on the stack with the result of a kernel, or raise if that had no memory. */
static void finish(uint64_t *stack, size_t tensors, Tensor result, bool had_memory) {
    for (size_t i = 0; i < tensors; i++) torch.delete_tensor_object(tensor_at(stack, i));
    if (result && !had_memory) torch.delete_tensor_object(result);
    CHECK(had_memory, "sat's kernel ran out of memory.");
    stack[0] = (uintptr_t)result;
}

static void leave_to_torch(const char *name, const char *overload, uint64_t *stack) {
    CHECK(!torch.call_dispatcher(name, overload, stack), "torch refused these tensors too. It has logged why above.");
}

/* linear(x, weight), linear.int8(x, codes, scales) and linear.int4(x, codes, scales, offsets). */
static void linear(uint64_t *stack, uint64_t arguments, uint64_t results) {
    Array arrays[4] = {0};
    bool fits = true;
    for (uint64_t i = 0; fits && i < arguments; i++) fits = read_array(tensor_at(stack, i), &arrays[i]);
    const Array *x = &arrays[0], *scales = arguments > 2 ? &arrays[2] : NULL;
    const Array *offsets = arguments > 3 ? &arrays[3] : NULL;
    Group all = {0};
    Matmul job = {.matrices = 1, .groups = &all, .group_count = 1};
    if (!fits || x->rows > (scales ? max_quantized_rows : max_float_rows) ||
        !set_factors(&job, x, &arrays[1], scales, offsets)) {
        leave_to_torch("sat_torch::linear", offsets ? "int4" : scales ? "int8" : "", stack);
        return;
    }
    all.rows = x->rows;
    const Tensor result = new_result(x, job.outputs, &job.result);
    finish(stack, arguments, result, result && run_matmul(&job, chosen_set, parallel, threads()));
}

/* attend(query, key, value, mask, scale) */
static void attend(uint64_t *stack, uint64_t arguments, uint64_t results) {
    const Tensor query = tensor_at(stack, 0), key = tensor_at(stack, 1), value = tensor_at(stack, 2);
    const Tensor seen = tensor_at(stack, 3);
    double scale;
    memcpy(&scale, &stack[4], sizeof scale);
    Array shape;
    Heads mask;
    Attention job = {.scale = (float)scale};
    if (!read_strided(query, &shape) || !is_float(job.type = shape.type) || !read_heads(query, job.type, &job.query) ||
        !read_heads(key, job.type, &job.key) || !read_heads(value, job.type, &job.value) || !is_boolean(seen) ||
        !read_heads(seen, INT4, &mask) || !set_attention(&job, &mask)) {
        leave_to_torch("sat_torch::attend", "", stack);
        return;
    }
    void *data = NULL;
    const Tensor result = new_result(&shape, job.value.size, &data);
    if (result) {
        read_heads(result, job.type, &job.result);
        run_attention(&job, chosen_set, parallel, threads());
    }
    finish(stack, 4, result, result != NULL);
}

static bool find_functions(void *library) {
#define FIND(name) (*(void **)&torch.name = dlsym(library, "aoti_torch_" #name))
    return FIND(get_dim) && FIND(get_sizes) && FIND(get_dtype) && FIND(get_data_ptr) && FIND(is_contiguous) &&
           FIND(empty_strided) && FIND(delete_tensor_object) && FIND(call_dispatcher) && FIND(library_init_impl) &&
           FIND(library_impl) && FIND(check) && FIND(get_strides) &&
           (*(void **)&torch.get_num_threads = dlsym(library, "torch_get_num_threads"));
}

static bool find_constant(void *library, const char *name, int32_t *value) {
    int32_t (*get)(void);
    if (!(*(void **)&get = dlsym(library, name))) return false;
    *value = get();
    return true;
}

static bool find_constants(void *library) {
    return find_constant(library, "aoti_torch_device_type_cpu", &torch.cpu) &&
           find_constant(library, "aoti_torch_dtype_bool", &torch.boolean) &&
           find_constant(library, "aoti_torch_dtype_float32", &torch.dtypes[FLOAT32]) &&
           find_constant(library, "aoti_torch_dtype_bfloat16", &torch.dtypes[BFLOAT16]) &&
           find_constant(library, "aoti_torch_dtype_int8", &torch.dtypes[INT8]) &&
           find_constant(library, "aoti_torch_dtype_uint8", &torch.dtypes[INT4]) &&
           find_constant(library, "aoti_torch_dtype_int64", &torch.dtypes[INT64]);
}

bool register_operators(void *library, size_t float_rows, size_t quantized_rows) {
    max_float_rows = float_rows;
    max_quantized_rows = quantized_rows;
    void *operators; /* They stay registered as long as this is not deleted, which is for ever. */
    return find_functions(library) && find_constants(library) &&
           !torch.library_init_impl("sat", "CPU", __FILE__, __LINE__, &operators) &&
           !torch.library_impl(operators, "linear", linear) && !torch.library_impl(operators, "linear.int8", linear) &&
           !torch.library_impl(operators, "linear.int4", linear) && !torch.library_impl(operators, "attend", attend);
}
