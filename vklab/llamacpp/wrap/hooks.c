/* Functions of ggml that a preloaded library takes over, to hand its tensors and graphs to Python. */
#define _GNU_SOURCE
#include "hooks.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

PythonHooks vklab_python;
_Atomic uint64_t destroyed_buffers;
__thread NewBuffer *new_buffers;
__thread uint64_t new_buffer_count;
__thread void *running_scheduler;
__thread Run *run;
__thread uint64_t replayed_blocks;

static void fail(const char *message, const char *detail) {
    fprintf(stderr, "vklab: %s%s\n", message, detail);
    _exit(2);
}

/* Python */

static void *symbol(void *library, const char *name) {
    void *address = dlsym(library, name);
    if (!address) {
        fail("this program lacks the function ", name);
    }
    return address;
}

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    if (!value) {
        fail("the program has removed the variable ", variable);
    }
    return value;
}

static void start_python(void) {
    void *python = dlopen(setting("VKLAB_WRAP_LIBPYTHON"), RTLD_NOW | RTLD_GLOBAL);
    if (!python) {
        fail("Python cannot be loaded into this program: ", dlerror());
    }
    void *(*decode)(const char *, size_t *) = symbol(python, "Py_DecodeLocale");
    void (*set_program)(void *) = symbol(python, "Py_SetProgramName");
    void (*initialize)(int handles_signals) = symbol(python, "Py_InitializeEx");
    int (*run_code)(const char *) = symbol(python, "PyRun_SimpleString");
    void *(*release_lock)(void) = symbol(python, "PyEval_SaveThread");

    set_program(decode(setting("VKLAB_WRAP_PYTHON"), NULL)); /* from which it finds its standard library */
    initialize(false);
    if (run_code(setting("VKLAB_WRAP_START")) != 0) {
        fail("Python failed to start in this program", "");
    }
    release_lock();
}

/* Python starts only in a process that uses ggml, so not in a compiler that has inherited the preload. */
static void need_python(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_python);
}

/* ggml's functions */

#define GGML(name) ((__typeof__(&name))symbol(RTLD_NEXT, #name))

static __thread bool is_loading; /* tensors have been allocated, and no graph has come since */

EXPORT void *ggml_backend_alloc_ctx_tensors_from_buft(void *context, void *buffer_type) {
    need_python();
    vklab_python.before_allocation(context, buffer_type);
    NewBuffer seen[MAX_NEW_BUFFERS];
    new_buffers = seen;
    new_buffer_count = 0;
    void *buffer = GGML(ggml_backend_alloc_ctx_tensors_from_buft)(context, buffer_type);
    new_buffers = NULL;
    if (!buffer && vklab_python.give_up_room(context)) { /* the model may still fit in ggml's own layout */
        buffer = GGML(ggml_backend_alloc_ctx_tensors_from_buft)(context, buffer_type);
    }
    vklab_python.after_allocation(context, buffer, seen, new_buffer_count);
    is_loading = true;
    return buffer;
}

EXPORT void ggml_backend_tensor_set(void *tensor, const void *data, size_t offset, size_t size) {
    if (is_loading && offset == 0 && vklab_python.defer_upload(tensor, data, size)) {
        return;
    }
    GGML(ggml_backend_tensor_set)(tensor, data, offset, size);
}

/* llama.cpp asks this when it fits a model to the device's memory. */
EXPORT size_t ggml_backend_alloc_ctx_tensors_from_buft_size(void *context, void *buffer_type) {
    need_python();
    vklab_python.before_allocation(context, buffer_type);
    size_t size = GGML(ggml_backend_alloc_ctx_tensors_from_buft_size)(context, buffer_type);
    vklab_python.after_allocation(context, NULL, NULL, 0);
    return size;
}

EXPORT void ggml_backend_buffer_free(void *buffer) {
    if (vklab_python.free_buffer) {
        vklab_python.free_buffer(buffer);
    }
    GGML(ggml_backend_buffer_free)(buffer);
}

EXPORT void ggml_backend_sched_set_eval_callback(void *scheduler, void *callback, void *user_data) {
    need_python();
    vklab_python.watch(scheduler, callback != NULL);
    GGML(ggml_backend_sched_set_eval_callback)(scheduler, callback, user_data);
}

EXPORT bool ggml_backend_sched_reserve(void *scheduler, void *graph) {
    need_python();
    vklab_python.rewrite(scheduler, graph, true);
    return GGML(ggml_backend_sched_reserve)(scheduler, graph);
}

EXPORT bool ggml_backend_sched_alloc_graph(void *scheduler, void *graph) {
    need_python();
    is_loading = false;
    vklab_python.rewrite(scheduler, graph, false);
    return GGML(ggml_backend_sched_alloc_graph)(scheduler, graph);
}

static int compute(int (*ggml_compute)(void *, void *), void *scheduler, void *graph) {
    if (running_scheduler) { /* one of the two functions below has called the other */
        return ggml_compute(scheduler, graph);
    }
    need_python();
    run = vklab_python.begin(scheduler, destroyed_buffers);
    running_scheduler = scheduler;
    replayed_blocks = 0;
    int status = ggml_compute(scheduler, graph);
    if (status == 0 && run && replayed_blocks != run->blocks_with_tokens) {
        fail("this build of ggml did not dispatch a replaced block as expected, so its result would be wrong", "");
    }
    running_scheduler = NULL;
    run = NULL;
    return status;
}

EXPORT int ggml_backend_sched_graph_compute(void *scheduler, void *graph) {
    return compute(GGML(ggml_backend_sched_graph_compute), scheduler, graph);
}

EXPORT int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    return compute(GGML(ggml_backend_sched_graph_compute_async), scheduler, graph);
}

EXPORT void ggml_backend_sched_free(void *scheduler) {
    if (vklab_python.free_scheduler) {
        vklab_python.free_scheduler(scheduler);
    }
    GGML(ggml_backend_sched_free)(scheduler);
}

/* In older builds the warm-up batch, whose result is dropped, goes to every expert. That is not the model's block, and
 * llama.cpp would take the experts back for it. So the warm-up stays an ordinary batch, as it is in newer builds. */
EXPORT void llama_set_warmup(void *context, bool is_warmup) {
    (void)context;
    (void)is_warmup;
}
