/* What the two halves of the preloaded library share. hooks.c hands ggml's graphs to Python, which replaces each MoE
 * block with one marked node. layer.c runs vklab's dispatches in that node's place. Python declares the same structs.
 */
#pragma once
#include "../vulkan_layer.h"

enum { BLOCK_BUFFERS = 3 }; /* the experts' input, the router's input, and the output */
enum { MAX_NEW_BUFFERS = 1024 };

typedef struct {
    VkPipeline pipeline;
    VkPipelineLayout layout;
    VkDescriptorSet set;
    uint32_t grid[3];
    uint32_t waits; /* a barrier comes first */
    uint8_t push_constants[128];
} Command;

typedef struct {
    VkDescriptorBufferInfo buffers[BLOCK_BUFFERS]; /* those that the commands were made for */
    const Command *commands;
    uint64_t command_count;
} Block;

typedef struct {
    Block *blocks;
    uint64_t block_count;
    uint64_t blocks_with_tokens; /* ggml skips the others */
} Run;

typedef struct {
    VkDevice handle;
    const VkPhysicalDeviceProperties *properties;
    const char *extensions; /* each with a space after it */
    uint32_t queue_family;
    uint32_t queue_flags;
} DeviceInfo;

typedef struct {
    const DeviceInfo *device;
    VkBuffer handle;
    uint64_t size;
} NewBuffer;

typedef struct {
    void (*before_allocation)(void *context, void *buffer_type);
    bool (*give_up_room)(void *context);
    void (*after_allocation)(void *context, void *buffer, const NewBuffer *new_buffers, uint64_t count);
    bool (*defer_upload)(void *tensor, const void *data, uint64_t size);
    void (*free_buffer)(void *buffer);
    void (*watch)(void *scheduler, bool is_watched);
    void (*rewrite)(void *scheduler, void *graph, bool is_reservation);
    Run *(*begin)(void *scheduler, uint64_t destroyed_buffers);
    void (*bind)(void *scheduler, uint64_t block_index, const VkDescriptorBufferInfo *buffers);
    void (*free_scheduler)(void *scheduler);
} PythonHooks;

extern EXPORT PythonHooks vklab_python; /* hooks.py fills it in */

extern _Atomic uint64_t destroyed_buffers; /* a new VkBuffer may get a destroyed one's handle */

extern __thread NewBuffer *new_buffers; /* set while ggml allocates a context's tensors */
extern __thread uint64_t new_buffer_count;

extern __thread void *running_scheduler; /* set while ggml records a graph */
extern __thread Run *run;
extern __thread uint64_t replayed_blocks;
