/* A Vulkan layer that runs vklab's dispatches in ggml's graphs.
 *
 * Python replaces each MoE block with one GLU node whose two parameters are a mark. ggml allocates, orders and records
 * that node like any other. The layer sees the mark in the push constants, and records vklab's dispatches in its place.
 */
#define _GNU_SOURCE
#include "hooks.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

static const uint32_t MARK = 0x4A6B1AB5;       /* the first parameter's bits */
static const uint32_t INDEX_MARK = 0x4B5A0000; /* the second's, with the block's index in the low 16 bits */

#define DEVICE_FUNCTIONS(X) \
    X(CreateBuffer) X(DestroyBuffer) X(UpdateDescriptorSets) X(QueueSubmit) X(CmdBindPipeline) \
    X(CmdBindDescriptorSets) X(CmdPushConstants) X(CmdPipelineBarrier) X(CmdDispatch)

typedef struct {
    DeviceInfo info;
    VkPhysicalDeviceProperties properties;
#define DECLARE(name) PFN_vk##name name;
    DEVICE_FUNCTIONS(DECLARE)
} Device;

static Device devices[MAX_DEVICES];

static Device *device_of(const void *object) {
    return &devices[device_number(object)];
}

bool layer_start(void) {
    return true;
}

static char *enabled_extensions(const VkDeviceCreateInfo *info) {
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    for (uint32_t i = 0; i < info->enabledExtensionCount; i++) {
        fprintf(stream, "%s ", info->ppEnabledExtensionNames[i]);
    }
    fclose(stream);
    return text;
}

void layer_add_device(VkDevice handle, VkPhysicalDevice adapter, const VkDeviceCreateInfo *info) {
    Device *device = device_of(handle);
    const VkDeviceQueueCreateInfo *queue = &info->pQueueCreateInfos[0]; /* ggml's compute queue comes first */
    NEXT_INSTANCE_FUNCTION(GetPhysicalDeviceProperties)(adapter, &device->properties);
    device->info =
        (DeviceInfo){handle, &device->properties, enabled_extensions(info), queue->queueFamilyIndex, queue->flags};
#define LOAD(name) device->name = NEXT_DEVICE_FUNCTION(handle, name);
    DEVICE_FUNCTIONS(LOAD)
}

static VkResult CreateBuffer(VkDevice handle, const VkBufferCreateInfo *info, const VkAllocationCallbacks *allocator,
                             VkBuffer *buffer) {
    Device *device = device_of(handle);
    VkResult result = device->CreateBuffer(handle, info, allocator, buffer);
    if (result == VK_SUCCESS && new_buffers && new_buffer_count < MAX_NEW_BUFFERS) {
        new_buffers[new_buffer_count++] = (NewBuffer){&device->info, *buffer, info->size};
    }
    return result;
}

static void DestroyBuffer(VkDevice handle, VkBuffer buffer, const VkAllocationCallbacks *allocator) {
    destroyed_buffers++;
    device_of(handle)->DestroyBuffer(handle, buffer, allocator);
}

/* Python submits to ggml's queue, which another thread of the program may be using. */
static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *submissions, VkFence fence) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    VkResult result = device_of(queue)->QueueSubmit(queue, count, submissions, fence);
    pthread_mutex_unlock(&lock);
    return result;
}

/* ggml skips a write that would not change a descriptor set, so the contents of the sets are kept here. */
typedef struct {
    VkDescriptorSet set;
    VkDescriptorBufferInfo buffers[BLOCK_BUFFERS];
} SetContents;

static int compare_sets(const void *a, const void *b) {
    return memcmp(a, b, sizeof(VkDescriptorSet));
}

static SetContents *contents_of(VkDescriptorSet set) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *tree;
    SetContents blank = {.set = set};
    pthread_mutex_lock(&lock);
    SetContents **found = tfind(&blank, &tree, compare_sets);
    if (!found) {
        found = tsearch(memcpy(malloc(sizeof blank), &blank, sizeof blank), &tree, compare_sets);
    }
    SetContents *contents = *found;
    pthread_mutex_unlock(&lock);
    return contents;
}

static void UpdateDescriptorSets(VkDevice handle, uint32_t write_count, const VkWriteDescriptorSet *writes,
                                 uint32_t copy_count, const VkCopyDescriptorSet *copies) {
    for (uint32_t i = 0; i < write_count; i++) {
        if (writes[i].descriptorCount == BLOCK_BUFFERS && writes[i].descriptorType == VK_DESCRIPTOR_TYPE_STORAGE_BUFFER) {
            SetContents *contents = contents_of(writes[i].dstSet);
            memcpy(contents->buffers, writes[i].pBufferInfo, sizeof contents->buffers);
        }
    }
    device_of(handle)->UpdateDescriptorSets(handle, write_count, writes, copy_count, copies);
}

static __thread VkDescriptorSet bound_set;
static __thread Block *marked_block;              /* the one that the next dispatch stands for */
static __thread VkCommandBuffer has_free_scratch; /* it has had a barrier since the last block */

static void CmdBindDescriptorSets(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipelineLayout layout,
                                  uint32_t first, uint32_t count, const VkDescriptorSet *sets, uint32_t offset_count,
                                  const uint32_t *offsets) {
    bound_set = sets[0];
    device_of(commands)->CmdBindDescriptorSets(commands, point, layout, first, count, sets, offset_count, offsets);
}

static void CmdPushConstants(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages,
                             uint32_t offset, uint32_t size, const void *values) {
    const uint32_t *words = values;
    for (uint32_t i = 0; run && i + 1 < size / 4; i++) {
        uint32_t index = words[i + 1] - INDEX_MARK;
        if (words[i] == MARK && index < run->block_count) {
            marked_block = &run->blocks[index];
        }
    }
    device_of(commands)->CmdPushConstants(commands, layout, stages, offset, size, values);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after,
                               VkDependencyFlags flags, uint32_t memory_count, const VkMemoryBarrier *memory,
                               uint32_t buffer_count, const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                               const VkImageMemoryBarrier *images) {
    if (memory_count && (before & after & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT)) {
        has_free_scratch = commands;
    }
    device_of(commands)->CmdPipelineBarrier(commands, before, after, flags, memory_count, memory, buffer_count, buffers,
                                            image_count, images);
}

static void wait_for_shaders(const Device *device, VkCommandBuffer commands) {
    const VkPipelineStageFlags stage = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    const VkMemoryBarrier barrier = {
        .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
        .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
        .dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT,
    };
    device->CmdPipelineBarrier(commands, stage, stage, 0, 1, &barrier, 0, NULL, 0, NULL);
}

/* ggml's own barriers order the block's inputs and output. It does not know of the scratch, which all blocks share. */
static void replay(const Device *device, VkCommandBuffer commands, const Block *block) {
    const VkPipelineBindPoint point = VK_PIPELINE_BIND_POINT_COMPUTE;
    if (has_free_scratch != commands) {
        wait_for_shaders(device, commands);
    }
    has_free_scratch = NULL;
    for (uint64_t i = 0; i < block->command_count; i++) {
        const Command *command = &block->commands[i];
        if (command->waits) {
            wait_for_shaders(device, commands);
        }
        device->CmdBindPipeline(commands, point, command->pipeline);
        device->CmdBindDescriptorSets(commands, point, command->layout, 0, 1, &command->set, 0, NULL);
        device->CmdPushConstants(commands, command->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                 sizeof command->push_constants, command->push_constants);
        device->CmdDispatch(commands, command->grid[0], command->grid[1], command->grid[2]);
    }
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    const Device *device = device_of(commands);
    Block *block = marked_block;
    if (!block) {
        device->CmdDispatch(commands, x, y, z);
        return;
    }
    marked_block = NULL;
    const SetContents *contents = contents_of(bound_set);
    if (!block->commands || memcmp(block->buffers, contents->buffers, sizeof block->buffers) != 0) {
        memcpy(block->buffers, contents->buffers, sizeof block->buffers);
        vklab_python.bind(running_scheduler, block - run->blocks, block->buffers);
    }
    replay(device, commands, block);
    replayed_blocks++;
}

const Hook layer_hooks[] = {
    HOOK(CreateBuffer),          HOOK(DestroyBuffer),    HOOK(QueueSubmit),        HOOK(UpdateDescriptorSets),
    HOOK(CmdBindDescriptorSets), HOOK(CmdPushConstants), HOOK(CmdPipelineBarrier), HOOK(CmdDispatch),
    {NULL, NULL},
};
